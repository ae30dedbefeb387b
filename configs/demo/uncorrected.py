# The demo's detector: a small network trained from scratch on generated 96 x 96 scenes.
_base_ = "../fast/voc_uncorrected.py"

data_root = "data/scenes"

model = dict(
    channels_last=True,
    data_preprocessor=dict(_delete_=True, type="DetDataPreprocessor", mean=[90] * 3, std=[60] * 3, bgr_to_rgb=True),
    backbone=dict(
        _delete_=True,
        type="ResNet",
        depth=18,
        stem_channels=16,
        base_channels=16,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(1,),
        norm_eval=False,
    ),
    neck=None,
    rpn_head=dict(in_channels=32, feat_channels=32, anchor_generator=dict(scales=[3.5], strides=[8])),
    roi_head=dict(
        bbox_roi_extractor=dict(output_size=5, out_channels=32, featmap_strides=[8]),
        bbox_head=dict(in_channels=32, fc_out_channels=128, roi_feat_size=5, num_classes=6),
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=64)),
        rpn_proposal=dict(nms_pre=200, max_per_img=64),
        rcnn=dict(sampler=dict(num=64, add_gt_as_proposals=True)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=200, max_per_img=50)),
)

_scenes = dict(
    _delete_=True,
    type="CocoDataset",
    metainfo=dict(classes=["red", "green", "blue", "yellow", "purple", "cyan"]),
    data_root="{data_root}",
    data_prefix=dict(img="images/"),
    pipeline=[
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations"),
        dict(type="Resize", scale_factor=1.0),
        dict(type="PackDetInputs"),
    ],
)
train_dataloader = dict(batch_size=4, dataset=dict(**_scenes, ann_file="train.json"))
val_dataloader = dict(batch_size=8, dataset=dict(**_scenes, ann_file="val.json", test_mode=True))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=20, val_interval=20)
optim_wrapper = dict(optimizer=dict(lr=2e-3))
param_scheduler = [dict(type="CosineAnnealingLR", begin=0, end=20, convert_to_iter_based=True)]
default_hooks = dict(checkpoint=dict(interval=20), logger=dict(interval=100))
