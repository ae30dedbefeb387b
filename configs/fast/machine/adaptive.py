# The adaptive method on the machine-made annotations.
_base_ = "uncorrected.py"

custom_hooks = [dict(type="AdaptiveCorrectionHook")]
