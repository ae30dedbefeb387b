# P-LC on MNIST with 30% instance-dependent noise.
_base_ = "mnist_idn40.py"

noise = dict(rate=0.32)
