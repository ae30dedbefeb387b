import pytest
from helpers import load_demo_config
from mmdet.registry import DATASETS
from mmengine.registry import RUNNERS, init_default_scope
from torch.utils.data import DataLoader

from noisy_det.plugins.detection.noisy_dataset import get_ground_truth
from noisy_det.utils.errors import UsageError

LOAD = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
PACK = [dict(type="PackDetInputs")]


@pytest.fixture
def dataset_config(voc):
    init_default_scope("mmdet")
    prefix = dict(sub_data_root="VOC2007/")
    listing = "VOC2007/ImageSets/Main/train.txt"
    return dict(type="VOCDataset", data_root=str(voc), ann_file=listing, data_prefix=prefix, pipeline=LOAD + PACK)


def build_noisy(dataset, **noise):
    return DATASETS.build(dict(type="NoisyDataset", dataset=dataset, **dict(label_noise=0.5, box_noise=0.3) | noise))


def list_annotations(samples):
    instance_lists = [sample["data_samples"].gt_instances for sample in samples]
    return [(instances.bboxes.tensor.tolist(), instances.labels.tolist()) for instances in instance_lists]


def read_annotations(dataset):
    return list_annotations(dataset[index] for index in range(len(dataset)))


def test_noise_is_deterministic_across_epochs_and_workers(dataset_config):
    expected = read_annotations(build_noisy(dataset_config))
    assert expected != read_annotations(DATASETS.build(dataset_config))
    loader = DataLoader(build_noisy(dataset_config), batch_size=None, num_workers=2, collate_fn=dict)
    assert list_annotations(loader) == list_annotations(loader) == expected
    assert read_annotations(build_noisy(dataset_config | dict(serialize_data=False))) == expected
    assert read_annotations(build_noisy(dataset_config, seed=1)) != expected


def test_wrappers_preserve_noise(dataset_config):
    expected = read_annotations(build_noisy(dataset_config))
    nested = build_noisy(
        dict(
            type="RepeatDataset", times=2, dataset=dict(type="ConcatDataset", datasets=[dataset_config, dataset_config])
        )
    )
    assert read_annotations(nested) == expected * 4
    assert len(get_ground_truth(nested)) == 4
    assert (
        read_annotations(
            build_noisy(dict(type="MultiImageMixDataset", dataset=dataset_config | dict(pipeline=LOAD), pipeline=PACK))
        )
        == expected
    )


def test_class_balancing_uses_noisy_labels(dataset_config):
    balanced = dict(type="ClassBalancedDataset", oversample_thr=1.5, dataset=dataset_config)
    from_noisy = DATASETS.build(balanced | dict(dataset=build_noisy(dataset_config, label_noise=1)))
    assert build_noisy(balanced, label_noise=1).repeat_indices == from_noisy.repeat_indices
    assert build_noisy(balanced, label_noise=1).get_cat_ids(0) != DATASETS.build(balanced).get_cat_ids(0)


def test_test_mode_is_rejected(dataset_config):
    with pytest.raises(UsageError, match="test_mode"):
        build_noisy(dataset_config | dict(test_mode=True))


def test_noise_options_apply_to_training_data_only(scenes, tmp_path):
    runner = RUNNERS.build(load_demo_config(scenes, tmp_path, "label_noise=1", "box_noise=0"))
    clean = RUNNERS.build(load_demo_config(scenes, tmp_path, "label_noise=0", "box_noise=0"))
    pairs = zip(
        read_annotations(runner.train_dataloader.dataset), read_annotations(clean.train_dataloader.dataset), strict=True
    )
    for (boxes, labels), (true_boxes, true_labels) in pairs:
        assert boxes == true_boxes
        assert all(label != truth for label, truth in zip(labels, true_labels, strict=True))
    assert read_annotations(runner.val_dataloader.dataset) == read_annotations(clean.val_dataloader.dataset)
