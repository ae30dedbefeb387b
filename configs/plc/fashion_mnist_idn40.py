# P-LC on Fashion-MNIST with 40% instance-dependent noise.
_base_ = "../_base_/plc.py"

data_root = "data/fashion-mnist"
model = dict(mean=[72.9], std=[90.0])
_classes = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
train_dataloader = dict(dataset=dict(classes=_classes))
val_dataloader = dict(dataset=dict(classes=_classes))
test_dataloader = val_dataloader
