# VOC 2007 and 2012 trainval, scored on VOC 2007 test. Unlike mmdet's recipe, it ignores no box for being small.
_base_ = "mmdet::_base_/datasets/voc0712.py"

data_root = "data/VOCdevkit"

train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="ConcatDataset",
        ignore_keys=["dataset_type"],
        datasets=[
            dict(
                type="VOCDataset",
                data_root="{data_root}",
                ann_file=f"{year}/ImageSets/Main/trainval.txt",
                data_prefix=dict(sub_data_root=f"{year}/"),
                filter_cfg=dict(filter_empty_gt=True),
                pipeline=_base_.train_pipeline,
            )
            for year in ("VOC2007", "VOC2012")
        ],
    )
)
val_dataloader = dict(dataset=dict(data_root="{data_root}"))
test_dataloader = val_dataloader
val_evaluator = dict(iou_thrs=[0.5, 0.75])
test_evaluator = val_evaluator
