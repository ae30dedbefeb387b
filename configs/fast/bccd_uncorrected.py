# The fast recipe on BCCD's blood cells, without correction. data_root is the directory that contains Annotations.
_base_ = "voc_uncorrected.py"

data_root = "data/bccd"
_cells = dict(
    type="XMLDataset",
    metainfo=dict(classes=("RBC", "WBC", "Platelets")),
    data_prefix=dict(sub_data_root=""),
)
# BCCD has two boxes without area.
_load, _annotate, *_rest = _base_.train_dataloader.dataset.pipeline
_pipeline = [_load, _annotate, dict(type="FilterAnnotations", min_gt_bbox_wh=(0.5, 0.5)), *_rest]

model = dict(roi_head=dict(bbox_head=dict(num_classes=3)))
train_dataloader = dict(
    batch_size=2, dataset=dict(**_cells, ann_file="ImageSets/Main/trainval.txt", pipeline=_pipeline)
)
val_dataloader = dict(dataset=dict(**_cells, ann_file="ImageSets/Main/test.txt"))
test_dataloader = val_dataloader
