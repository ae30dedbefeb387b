# P-LC on SVHN with 50% instance-dependent noise.
_base_ = "svhn_idn40.py"

noise = dict(rate=0.52)
