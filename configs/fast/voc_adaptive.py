# The fast recipe with the adaptive method.
_base_ = "voc_uncorrected.py"

custom_hooks = [dict(type="AdaptiveCorrectionHook")]
