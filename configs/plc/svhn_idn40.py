# P-LC on SVHN with 40% instance-dependent noise.
_base_ = "../_base_/plc.py"

data_root = "data/svhn"
model = dict(
    backbone=dict(type="ResNet_CIFAR", depth=18), channels=512, mean=[111.6, 113.2, 120.6], std=[50.5, 51.3, 50.2]
)
custom_hooks = [
    dict(
        type="PLCHook",
        student_epochs=100,
        teacher_epochs=150,
        teacher=dict(type="Siamese5", in_channels=3, side=32),
        teacher_lr=8e-5,
        margin=0.2,
    )
]
train_dataloader = dict(dataset=dict(shift=4, flip=True))
