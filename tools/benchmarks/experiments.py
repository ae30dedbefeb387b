"""The runs behind the accuracy tables, and the tables that they appear in. A run is stored once."""

from typing import NamedTuple


class Run(NamedTuple):
    """A shipped config with options.

    Attributes:
        weights_of: Only score, with this other run's last checkpoint.
        exported: Export that checkpoint first, and score the export with these options.
        annotator: Train on the images that this other run did not see, as it annotates them.
    """

    config: str
    options: tuple[str, ...] = ()
    weights_of: str | None = None
    exported: tuple[str, ...] | None = None
    annotator: str | None = None


class Row(NamedTuple):
    """A table row: a title, a run, and the paper's mAP50 for the nearest setting.

    Recovery is measured from the best of the runs ``floor`` to the best of the runs ``ceiling``.
    """

    title: str
    run: str
    paper: float | None = None
    floor: tuple[str, ...] = ()
    ceiling: tuple[str, ...] = ("clean", "clean_12_epochs")


def get_noise_options(percent: int) -> tuple[str, ...]:
    return f"label_noise={percent / 100}", f"box_noise={percent / 100}"


def get_seed_options(number: int) -> tuple[str, ...]:
    return f"randomness.seed={number}", f"noise_seed={number}"


def get_epoch_options(count: int) -> tuple[str, ...]:
    """Stretch the fast recipe's schedule."""
    ends = ("train_cfg.max_epochs", "train_cfg.val_interval", "param_scheduler.1.end")
    return *(f"{key}={count}" for key in ends), f"param_scheduler.1.begin={count * 5 // 8}"


PLAIN = "fast/voc_uncorrected"
DUAL = "fast/voc_dual_head"
ADAPTIVE = "fast/voc_adaptive"
FOUR_ERROR_TYPES = (*get_noise_options(20), "more_noise.missing=0.2", "more_noise.spurious=0.2")
BASELINES = ("co_teaching", "sd_locnet", "note_rcnn", "oa_mil")
ABLATIONS = ("objectness_only", "cabbc_only", "one_head", "no_cabbc")

RUNS = {
    "clean": Run(PLAIN, get_noise_options(0)),
    "uncorrected": Run(PLAIN),
    "dual_head": Run(DUAL),
    **{name: Run(f"fast/baselines/{name}") for name in BASELINES},
    **{name: Run(f"fast/ablations/{name}") for name in ABLATIONS},
    "both_heads": Run("fast/ablations/both_heads", weights_of="dual_head"),
    "dual_head_0_0": Run(DUAL, (*get_noise_options(0), "custom_hooks.0.step_size=0")),
    "uncorrected_20_20": Run(PLAIN, get_noise_options(20)),
    "dual_head_20_20": Run(DUAL, (*get_noise_options(20), "custom_hooks.0.step_size=3000")),
    "annotator": Run("fast/machine/annotator"),
    "machine_uncorrected": Run("fast/machine/uncorrected", annotator="annotator"),
    "machine_dual_head": Run("fast/machine/dual_head", annotator="annotator"),
    "machine_adaptive": Run("fast/machine/adaptive", annotator="annotator"),
    "temperature_0.2": Run(DUAL, ("custom_hooks.1.temperature=0.2",)),
    "temperature_1.0": Run(DUAL, ("custom_hooks.1.temperature=1.0",)),
    "resnet_uncorrected": Run("small/resnet50_uncorrected"),
    "resnet_dual_head": Run("small/resnet50_dual_head"),
    "resnet_exported": Run("small/resnet50_dual_head", weights_of="resnet_dual_head", exported=()),
    "clean_12_epochs": Run(PLAIN, (*get_noise_options(0), *get_epoch_options(12))),
    "uncorrected_4_epochs": Run(PLAIN, get_epoch_options(4)),
    "adaptive": Run(ADAPTIVE),
    "adaptive_0_0": Run(ADAPTIVE, get_noise_options(0)),
    "four_faults_uncorrected": Run(PLAIN, FOUR_ERROR_TYPES),
    "four_faults_adaptive": Run(ADAPTIVE, FOUR_ERROR_TYPES),
    "resnet_adaptive": Run("small/resnet50_adaptive"),
    # The export's backbone file holds the hub's weights, so the cached features are valid.
    "dual_head_exported": Run(
        DUAL, weights_of="dual_head", exported=("model.backbone.checkpoint=None", "model.backbone.cache=True")
    ),
}

TABLES = {
    "headline": [
        Row("Clean annotations", "clean", 78.2),
        Row("Uncorrected", "uncorrected", 50.0),
        Row("Dual-head correction", "dual_head", 69.1),
        Row("Adaptive", "adaptive"),
    ],
    "baselines": [
        Row("Co-teaching", "co_teaching", 55.8),
        Row("SD-LocNet", "sd_locnet", 54.5),
        Row("NOTE-RCNN", "note_rcnn", 57.8),
        Row("OA-MIL", "oa_mil"),
    ],
    "ablations": [
        Row("Objectness only", "objectness_only", 55.7),
        Row("CA-BBC only", "cabbc_only", 61.7),
        Row("One head, no CA-BBC", "one_head", 65.3),
        Row("Two heads, no CA-BBC", "no_cabbc", 66.0),
        Row("Whole method, both heads at inference", "both_heads", 69.8),
    ],
    "temperatures": [Row("T = 0.2", "temperature_0.2"), Row("T = 1.0", "temperature_1.0")],
    "noise_levels": [
        Row("0 + 0, uncorrected", "clean", 78.2),
        Row("0 + 0, dual-head", "dual_head_0_0", 80.1),
        Row("0 + 0, adaptive", "adaptive_0_0"),
        Row("20 + 20, uncorrected", "uncorrected_20_20", 70.7),
        Row("20 + 20, dual-head", "dual_head_20_20", 76.7),
    ],
    "schedules": [
        Row("Uncorrected, 4 epochs", "uncorrected_4_epochs"),
        Row("Clean annotations, 12 epochs", "clean_12_epochs"),
    ],
    "four_faults": [
        Row("Uncorrected", "four_faults_uncorrected"),
        Row("Adaptive", "four_faults_adaptive", floor=("four_faults_uncorrected",)),
    ],
    "machine": [
        Row("The annotator", "annotator", 40.5),
        Row("Uncorrected", "machine_uncorrected", 41.5),
        Row("Dual-head correction", "machine_dual_head", 46.5),
        Row("Adaptive", "machine_adaptive"),
    ],
    "resnet": [
        Row("Uncorrected", "resnet_uncorrected"),
        Row("Dual-head correction", "resnet_dual_head"),
        Row("Adaptive, with the proposal stage alone", "resnet_adaptive"),
    ],
    "export": [Row("Fast recipe, exported", "dual_head_exported"), Row("ResNet-50, exported", "resnet_exported")],
}
# The tables at 40% + 40% share this floor.
UNCORRECTED = ("uncorrected", "uncorrected_4_epochs")
for _name in ("headline", "baselines", "ablations", "temperatures"):
    TABLES[_name] = [
        row if row.run in ("clean", "uncorrected") else row._replace(floor=UNCORRECTED) for row in TABLES[_name]
    ]
