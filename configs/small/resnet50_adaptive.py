# The small ResNet with the adaptive method.
_base_ = "resnet50_uncorrected.py"

custom_hooks = [dict(type="AdaptiveCorrectionHook")]
