# The weak detector that makes coco_machine.py's annotations: plain training on a clean tenth of train2017.
_base_ = ["_base_/faster_rcnn.py", "_base_/coco.py"]

model = dict(expected_hooks=[], roi_head=dict(num_heads=1))
custom_hooks = []
train_dataloader = dict(dataset=dict(indices=11829))
