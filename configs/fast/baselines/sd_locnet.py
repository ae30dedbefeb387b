# SD-LocNet's adaptive sampling.
_base_ = "../voc_dual_head.py"

model = dict(expected_hooks=["SDLocNetHook"], roi_head=dict(num_heads=1))
custom_hooks = [dict(type="SDLocNetHook", warmup=0.375)]
