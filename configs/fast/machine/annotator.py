# The weak detector that makes the annotations: plain training on a clean tenth of VOC 2007 train.
_base_ = "../voc_uncorrected.py"

label_noise = 0.0
box_noise = 0.0
train_dataloader = dict(dataset=dict(indices=250))
train_cfg = dict(max_epochs=15, val_interval=15)
param_scheduler = [_base_.param_scheduler[0], dict(_base_.param_scheduler[1], begin=9, end=15)]
