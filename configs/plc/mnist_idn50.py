# P-LC on MNIST with 50% instance-dependent noise.
_base_ = "mnist_idn40.py"

noise = dict(rate=0.52)
