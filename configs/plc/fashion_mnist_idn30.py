# P-LC on Fashion-MNIST with 30% instance-dependent noise.
_base_ = "fashion_mnist_idn40.py"

noise = dict(rate=0.32)
