# Table 4: the whole method, with both heads averaged at inference.
_base_ = "../voc_dual_head.py"

model = dict(roi_head=dict(inference="both"))
