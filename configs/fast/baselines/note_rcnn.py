# NOTE-RCNN. It is given the true fraction of correct labels, so change seed_share with label_noise.
_base_ = "../voc_dual_head.py"

model = dict(expected_hooks=["NoteRCNNHook"], roi_head=dict(inference="both"))
custom_hooks = [dict(type="NoteRCNNHook", seed_share=0.6, warmup=0.25, seeds_at=0.375, teacher_at=0.75)]
