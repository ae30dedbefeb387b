# Table 4: soft labels and refinement from two heads, with no box step.
_base_ = "../voc_noise40_40.py"

model = dict(expected_hooks=["SoftLabelHook"])
custom_hooks = [_base_.custom_hooks[1]]
