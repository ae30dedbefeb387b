# The paper's detector and optimiser: Faster R-CNN, ResNet-50 FPN, smooth L1, SGD at 0.02 for a batch of 16.
_base_ = ["mmdet::_base_/models/faster-rcnn_r50_fpn.py", "runtime.py"]

model = dict(
    type="NoiseResistantRCNN",
    channels_last=True,
    backbone=dict(init_cfg=dict(checkpoint="hf-hub://timm/resnet50.tv_in1k")),
    rpn_head=dict(loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9)),
    roi_head=dict(bbox_head=dict(loss_bbox=dict(type="SmoothL1Loss", beta=1.0))),
)
custom_hooks = [dict(type="CABBCHook", step_size=200, reject_above=0.9), dict(type="SoftLabelHook")]

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=12, val_interval=1)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="SGD", lr=0.02, momentum=0.9, weight_decay=1e-4))
auto_scale_lr = dict(enable=True, base_batch_size=16)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=500),
    dict(type="MultiStepLR", milestones=[8, 11], gamma=0.1),
]
