_base_ = ["_base_/faster_rcnn.py", "_base_/coco.py"]

label_noise = 0.4
box_noise = 0.4
