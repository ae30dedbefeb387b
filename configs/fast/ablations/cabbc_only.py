# Table 1: the box step alone.
_base_ = "../voc_dual_head.py"

model = dict(expected_hooks=["CABBCHook"])
custom_hooks = [_base_.custom_hooks[0]]
