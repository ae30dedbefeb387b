# Plain training on the noisy annotations.
_base_ = "../voc_noise40_40.py"

model = dict(expected_hooks=[], roi_head=dict(num_heads=1))
custom_hooks = []
