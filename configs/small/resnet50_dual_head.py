# The small ResNet with the paper's method. It learns slowly and regresses poorly, so correction is late and gentle.
_base_ = "resnet50_uncorrected.py"

model = dict(expected_hooks=["CABBCHook", "SoftLabelHook"], roi_head=dict(num_heads=2))
custom_hooks = [
    dict(type="CABBCHook", step_size=10000, reject_above=1, warmup=0.5),
    dict(type="SoftLabelHook", refinement=0.3, warmup=0.5),
]
