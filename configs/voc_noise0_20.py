_base_ = "voc_noise40_40.py"

label_noise = 0.0
box_noise = 0.2
custom_hooks = [dict(type="CABBCHook", step_size=100, reject_above=0.9), dict(type="SoftLabelHook")]
