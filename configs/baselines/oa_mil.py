# OA-MIL, with its published settings.
_base_ = "../voc_noise40_40.py"

model = dict(expected_hooks=["OAMILHook"], roi_head=dict(num_heads=1))
custom_hooks = [dict(type="OAMILHook")]
