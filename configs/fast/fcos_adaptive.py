# The FCOS head with the adaptive method.
_base_ = "fcos_uncorrected.py"

custom_hooks = [dict(type="AdaptiveCorrectionHook")]
