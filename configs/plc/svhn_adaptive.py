# Our corrector on SVHN, with P-LC's student and trusted set. Set noise.rate for another rate than 40%.
_base_ = "svhn_idn40.py"

custom_hooks = [dict(type="SelfCorrectionHook")]
train_cfg = dict(max_epochs=10)
param_scheduler = dict(type="CosineAnnealingLR", by_epoch=False)
