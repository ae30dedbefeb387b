# Co-teaching, which is given the noise rate, on MNIST with 40% noise.
_base_ = "../mnist_idn40.py"

model = dict(type="CoTeachingClassifier", noise_rate=0.41)
custom_hooks = []
