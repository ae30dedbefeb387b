# The fast recipe with the paper's method.
_base_ = "voc_uncorrected.py"

model = dict(expected_hooks=["CABBCHook", "SoftLabelHook"], roi_head=dict(num_heads=2))
# docs/dual-head.md says why these differ from the paper's step size, rejection and refinement.
custom_hooks = [
    dict(type="CABBCHook", step_size=6000, reject_above=1, warmup=0.375),
    dict(type="SoftLabelHook", refinement=0.75, warmup=0.375),
]
