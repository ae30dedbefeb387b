# The deep abstaining classifier on MNIST with 40% noise.
_base_ = "../mnist_idn40.py"

custom_hooks = [dict(type="DACHook")]
