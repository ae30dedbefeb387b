# The demo's detector with the paper's method.
_base_ = "uncorrected.py"

model = dict(expected_hooks=["CABBCHook", "SoftLabelHook"], roi_head=dict(num_heads=2))
custom_hooks = [dict(type="CABBCHook", step_size=6000, reject_above=1), dict(type="SoftLabelHook", refinement=0.75)]
