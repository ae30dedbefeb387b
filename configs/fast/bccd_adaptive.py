# The fast recipe on BCCD, with the adaptive method.
_base_ = "bccd_uncorrected.py"

custom_hooks = [dict(type="AdaptiveCorrectionHook")]
