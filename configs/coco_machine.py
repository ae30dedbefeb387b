# Train on unlabeled2017, as annotated by coco_annotator.py's detector.
_base_ = ["_base_/faster_rcnn.py", "_base_/coco.py"]

train_dataloader = dict(dataset=dict(ann_file="annotations/machine.json", data_prefix=dict(img="unlabeled2017/")))
custom_hooks = [dict(type="CABBCHook", step_size=100, reject_above=0.9), dict(type="SoftLabelHook")]
