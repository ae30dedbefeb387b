# The paper's method on the machine-made annotations.
_base_ = "uncorrected.py"

model = dict(expected_hooks=["CABBCHook", "SoftLabelHook"], roi_head=dict(num_heads=2))
custom_hooks = [
    dict(type="CABBCHook", step_size=3000, warmup=0.375),
    dict(type="SoftLabelHook", refinement=0.75, warmup=0.375),
]
