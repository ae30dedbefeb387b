# mmdet's FCOS head on the fast recipe's frozen features, without correction.
_base_ = "voc_uncorrected.py"

model = dict(
    _delete_=True,
    type="FCOS",
    data_preprocessor=_base_.model.data_preprocessor,
    backbone=_base_.model.backbone,
    neck=_base_.model.neck,
    bbox_head=dict(
        type="FCOSHead",
        num_classes=20,
        in_channels=96,
        feat_channels=96,
        stacked_convs=1,
        strides=[14],
        regress_ranges=[(-1, 1e8)],
        norm_on_bbox=True,
        centerness_on_reg=True,
        center_sampling=True,
        loss_bbox=dict(type="GIoULoss"),
    ),
    test_cfg=dict(nms_pre=1000, score_thr=0.05, nms=dict(type="nms", iou_threshold=0.5), max_per_img=100),
)
