# Our corrector on MNIST, with P-LC's student and trusted set. Set noise.rate for another rate than 40%.
_base_ = "mnist_idn40.py"

custom_hooks = [dict(type="SelfCorrectionHook")]
train_dataloader = dict(dataset=dict(shift=2, turn=12, zoom=0.13))
train_cfg = dict(max_epochs=10)
param_scheduler = dict(type="CosineAnnealingLR", by_epoch=False)
