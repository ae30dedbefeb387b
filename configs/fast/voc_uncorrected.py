# The fast recipe without correction: Faster R-CNN heads on frozen, cached DINOv2 features; VOC 2007 train and val.
_base_ = "../_base_/runtime.py"

data_root = "data/VOCdevkit"
label_noise = 0.4
box_noise = 0.4

model = dict(
    type="NoiseResistantRCNN",
    expected_hooks=[],
    data_preprocessor=dict(type="ImageListPreprocessor", pad_size_divisor=14),
    backbone=dict(type="FrozenViT", model_name="vit_small_patch14_dinov2.lvd142m", blocks=[6, 11]),
    neck=dict(type="ProjectionNeck", in_channels=768, out_channels=96),
    rpn_head=dict(
        type="RPNHead",
        in_channels=96,
        feat_channels=96,
        anchor_generator=dict(
            type="AnchorGenerator", scales=[2.5, 5, 10, 20], ratios=[0.5, 1.0, 2.0], strides=[14], center_offset=0.5
        ),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder"),
        loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=True),
        loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9),
    ),
    roi_head=dict(
        type="DualRoIHead",
        num_heads=1,
        bbox_roi_extractor=dict(type="PrRoIExtractor", output_size=7, out_channels=96, featmap_strides=[14]),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            in_channels=96,
            fc_out_channels=256,
            roi_feat_size=7,
            num_classes=20,
            reg_class_agnostic=True,
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
            loss_bbox=dict(type="SmoothL1Loss", beta=1.0),
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3),
            sampler=dict(type="RandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False),
            allowed_border=-1,
            pos_weight=-1,
        ),
        rpn_proposal=dict(nms_pre=1000, max_per_img=300, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0),
        rcnn=dict(
            assigner=dict(
                type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, min_pos_iou=0.5, match_low_quality=False
            ),
            # Annotated boxes as proposals would train the heads to predict zero offsets for loose boxes.
            sampler=dict(type="RandomSampler", num=96, pos_fraction=0.25, add_gt_as_proposals=False),
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=600, max_per_img=150, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0),
        rcnn=dict(score_thr=0.01, nms=dict(type="nms", iou_threshold=0.5), max_per_img=100),
    ),
)

# No random augmentation: the cache holds one entry for each distinct input.
_load = dict(type="LoadImageFromFile")
_annotate = dict(type="LoadAnnotations")
_resize = dict(type="Resize", scale=(448, 448), keep_ratio=True)
_pack = dict(type="PackDetInputs")
_voc = dict(type="VOCDataset", data_root="{data_root}", data_prefix=dict(sub_data_root="VOC2007/"))

train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=True),
    batch_sampler=dict(type="AspectRatioBatchSampler"),
    dataset=dict(**_voc, ann_file="VOC2007/ImageSets/Main/train.txt", pipeline=[_load, _annotate, _resize, _pack]),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        **_voc, ann_file="VOC2007/ImageSets/Main/val.txt", test_mode=True, pipeline=[_load, _resize, _annotate, _pack]
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="VOCMetric", iou_thrs=[0.5, 0.75], eval_mode="11points")
test_evaluator = val_evaluator

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=8, val_interval=8)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05),
    # At the full learning rate, half the ReLUs of a head's wide first layer become inactive.
    paramwise_cfg=dict(custom_keys={"shared_fcs.0": dict(lr_mult=0.25)}),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=100),
    dict(type="LinearLR", start_factor=1.0, end_factor=0.01, begin=5, end=8, convert_to_iter_based=True),
]
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1), logger=dict(interval=100, ignore_last=False))
randomness = dict(seed=0)
