# A detector small enough for its checkpoint to be kept as a sample.
_base_ = "../../../configs/demo/dual_head.py"

label_noise = box_noise = 0
model = dict(
    expected_hooks=[],
    backbone=dict(stem_channels=1, base_channels=1),
    rpn_head=dict(in_channels=2, feat_channels=2),
    roi_head=dict(bbox_roi_extractor=dict(out_channels=2), bbox_head=dict(in_channels=2, fc_out_channels=2)),
)
custom_hooks = [dict(type="AdaptiveCorrectionHook"), dict(type="SDLocNetHook", warmup=0)]
optim_wrapper = dict(optimizer=dict(_delete_=True, type="SGD", lr=0.01))
val_cfg = val_dataloader = val_evaluator = None
train_cfg = dict(max_epochs=1)
