# A trainable backbone at a size that a CPU can train: ResNet-50 with FPN on 288-pixel images, last stage unfrozen.
_base_ = "../fast/voc_uncorrected.py"

model = dict(
    channels_last=True,
    data_preprocessor=dict(
        _delete_=True,
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(
        _delete_=True,
        type="ResNet",
        depth=50,
        out_indices=(2, 3),
        frozen_stages=3,
        init_cfg=dict(type="Pretrained", checkpoint="hf-hub://timm/resnet50.tv_in1k"),
    ),
    neck=dict(_delete_=True, type="FPN", in_channels=[1024, 2048], out_channels=96, num_outs=2),
    rpn_head=dict(anchor_generator=dict(scales=[2.5, 5], strides=[16, 32], base_sizes=[12, 44])),
    roi_head=dict(bbox_roi_extractor=dict(featmap_strides=[16])),
)

_load, _annotate, _resize, _pack = _base_.train_dataloader.dataset.pipeline
_resize = dict(_resize, scale=(288, 288))
train_dataloader = dict(dataset=dict(pipeline=[_load, _annotate, _resize, dict(type="RandomFlip", prob=0.5), _pack]))
val_dataloader = dict(dataset=dict(pipeline=[_load, _resize, _annotate, _pack]))
test_dataloader = val_dataloader

optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.05))), optimizer=dict(lr=6e-4))
default_hooks = dict(checkpoint=dict(max_keep_ckpts=5))
