# The paper's headline setting: VOC with 40% label noise and 40% box noise.
_base_ = ["_base_/faster_rcnn.py", "_base_/voc.py"]

label_noise = 0.4
box_noise = 0.4
model = dict(roi_head=dict(bbox_head=dict(num_classes=20)))
