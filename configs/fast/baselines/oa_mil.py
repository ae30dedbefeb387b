# OA-MIL, with its published settings.
_base_ = "../voc_dual_head.py"

model = dict(expected_hooks=["OAMILHook"], roi_head=dict(num_heads=1))
custom_hooks = [dict(type="OAMILHook", warmup=0.375)]
