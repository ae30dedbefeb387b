# Table 4: soft labels and refinement from two heads, with no box step.
_base_ = "../voc_dual_head.py"

model = dict(expected_hooks=["SoftLabelHook"])
custom_hooks = [_base_.custom_hooks[1]]
