# Co-teaching. It is given the true label noise rate, so change drop_share with label_noise.
_base_ = "../voc_dual_head.py"

model = dict(expected_hooks=["CoTeachingHook"])
custom_hooks = [dict(type="CoTeachingHook", drop_share=0.4, warmup=0.375, ramp=0.125)]
