_base_ = "voc_noise40_40.py"

label_noise = 0.0
box_noise = 0.4
