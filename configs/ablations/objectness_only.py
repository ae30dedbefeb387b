# Table 1: the box step alone, without its discrepancy term.
_base_ = "../voc_noise40_40.py"

model = dict(expected_hooks=["CABBCHook"])
custom_hooks = [dict(_base_.custom_hooks[0], discrepancy_weight=0)]
