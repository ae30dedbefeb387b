# Table 1: the box step alone.
_base_ = "../voc_noise40_40.py"

model = dict(expected_hooks=["CABBCHook"])
custom_hooks = [_base_.custom_hooks[0]]
