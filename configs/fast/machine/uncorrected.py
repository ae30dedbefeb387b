# Plain training on the other nine tenths, as annotated by annotator.py's detector.
_base_ = "../voc_uncorrected.py"

label_noise = 0.0
box_noise = 0.0
_classes = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow "
    "diningtable dog horse motorbike person pottedplant sheep sofa train tvmonitor"
)
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="CocoDataset",
        metainfo=dict(classes=_classes.split()),
        ann_file="work_dirs/machine.json",
        data_prefix=dict(img="{data_root}/VOC2007/JPEGImages"),
        filter_cfg=dict(filter_empty_gt=True),
        pipeline=_base_.train_dataloader.dataset.pipeline,
    )
)
