# Plain training on MNIST with 40% noise.
_base_ = "../mnist_idn40.py"

custom_hooks = []
