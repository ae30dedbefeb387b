_base_ = "voc_noise40_40.py"

label_noise = 0.2
box_noise = 0.4
