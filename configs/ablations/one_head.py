# Table 4: soft labels and refinement from one head, with no box step.
_base_ = "../voc_noise40_40.py"

model = dict(expected_hooks=["SoftLabelHook"], roi_head=dict(num_heads=1))
custom_hooks = [_base_.custom_hooks[1]]
