# The P-LC paper's setting for 28 x 28 grey images: CNN-4, Adam, 2% trusted, instance-dependent noise.
default_scope = "mmpretrain"
custom_imports = dict(imports=["noisy_det"])
# This runner applies data_root and noise after --cfg-options.
runner_type = "NoisyClsRunner"

# The rate is that of the untrusted images, which the paper sets 2 points above the nominal one.
noise = dict(kind="instance", rate=0.42, trusted=0.02, seed=0)
model = dict(type="ArrayClassifier", backbone=dict(type="CNN4"), channels=500, num_classes=10, mean=[33.3], std=[78.6])
custom_hooks = [dict(type="PLCHook", teacher=dict(type="Siamese5"))]

_loader = dict(num_workers=0, persistent_workers=False, pin_memory=False, collate_fn=dict(type="whole_batch"))
train_dataloader = dict(
    **_loader,
    batch_size=64,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(type="ArrayDataset", data_root="{data_root}", split="train"),
)
val_dataloader = dict(
    **_loader,
    batch_size=500,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="ArrayDataset", data_root="{data_root}", split="test"),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="Accuracy")
test_evaluator = val_evaluator

# The test set is scored once, after the last epoch.
train_cfg = dict(by_epoch=True, max_epochs=50, val_interval=10**6)
val_cfg = dict()
test_cfg = val_cfg
optim_wrapper = dict(optimizer=dict(type="Adam", lr=1e-3))
default_hooks = dict(
    checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=1), logger=dict(type="LoggerHook", interval=500)
)
randomness = dict(seed=0)
