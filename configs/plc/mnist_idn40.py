# P-LC on MNIST with 40% instance-dependent noise.
_base_ = "../_base_/plc.py"

data_root = "data/mnist"
