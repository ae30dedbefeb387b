# The paper's detector and noise, with the adaptive method in place of the paper's.
_base_ = "voc_noise40_40.py"

model = dict(expected_hooks=[], roi_head=dict(type="DualRoIHead", num_heads=1))
custom_hooks = [dict(type="AdaptiveCorrectionHook")]
