_base_ = "mmdet::_base_/default_runtime.py"

custom_imports = dict(imports=["noisy_det"])
# This runner applies data_root, label_noise, box_noise and noise_seed after --cfg-options.
runner_type = "NoisyDetRunner"
noise_seed = 0

val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
