# The paper's method with a search among jittered boxes in place of its gradient step. See docs/dual-head.md.
_base_ = "voc_dual_head.py"

custom_hooks = [dict(type="CABBCHook", search_pairs=8, reject_above=1, warmup=0.375), _base_.custom_hooks[1]]
