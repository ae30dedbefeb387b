"""All the stages in a row."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..audit import THRESHOLD
from ..audit.audit import Audit, load_audit
from ..audit.storage.layout import PAGE, STATE
from ..data import Dataset, load
from ..data.dataset import PathLike
from ..data.results.predictions import PredictionsLike
from ..features.detector import DetectorLike
from ..features.networks import BackboneLike
from ..features.segmenter import NONE, SegmenterLike
from ..utils.distributed import SINGLE_PROCESS, ProcessGroup, suspend_process_group
from ..utils.errors import UsageError
from ..utils.messages import logger
from ..utils.output import check_output_directory, check_output_is_empty
from .finding import find
from .inputs import Verified, collect_report_settings, load_dataset_backbone, load_inputs
from .reference import ReferenceLike
from .training import build_recipe, check_comparable, get_training_error, train

CHANGES = {
    "contents": "An image has changed",
    "algorithm": "noisy-det's method has changed",
    "from_audit": "--from-audit, or the audit that it names, has changed",
}


def clean(
    data: PathLike | Dataset | Any,
    out: PathLike,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    format: str | None = None,
    from_audit: PathLike | None = None,
    threshold: float = THRESHOLD,
    verified: Verified = (),
    predictions: PredictionsLike | None = None,
    reference: ReferenceLike = None,
    group_by: str | None = None,
    max_error_rate: float | None = None,
    link: bool = False,
    model: bool = True,
    compare: bool = False,
    config: str | None = None,
    cfg_options: Sequence[str] = (),
    resolution: int | None = None,
    backbone: BackboneLike = None,
    detector: DetectorLike = None,
    segmenter: SegmenterLike = None,
    device: str | None = None,
    seed: int = 0,
    resume: bool = False,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Do what ``noisy-det clean`` does, and return the contents of ``summary.json``. The arguments are its flags.

    With ``max_error_rate``, the summary's ``gate`` has the ``status``: ``passed``, ``failed`` or ``inconclusive``.

    Each process of ``process_group`` makes this call. Rank 0 writes and trains, and the others return an empty summary.
    """
    out = Path(out)
    if from_audit is not None and (compare or config or cfg_options):
        raise UsageError("--from-audit trains no model, so --compare, --config and --cfg-options do not apply.")
    model = model and from_audit is None
    dataset = data if isinstance(data, Dataset) else load(data, split, images, format)
    has_audit = process_group.run_on_rank_zero(lambda: resume and (out / STATE).is_file())
    if has_audit and process_group.rank:
        return {}
    if not has_audit:
        check_output_is_empty(out)
    dataset.validate_output_directory(out)
    for note in dataset.reader.notes:
        logger.warning(note)
    if compare:
        check_comparable(dataset, model)
    dataset.require_images()
    report_settings = collect_report_settings(dataset, group_by, max_error_rate)
    network = load_dataset_backbone(dataset, backbone, device) if model else None
    if model and (config or cfg_options):  # A mistake in these should not wait until the scoring is over.
        build_recipe(dataset, range(len(dataset)), config, cfg_options, network, resolution, seed)

    options: dict[str, Any] = {
        "from_audit": from_audit,
        "threshold": threshold,
        "verified": verified,
        "predictions": predictions,
        "reference": reference,
        "backbone": network or backbone,
        "detector": detector,
        "segmenter": segmenter,
        "device": device,
        "resolution": resolution,
        "seed": seed,
    }
    if has_audit:
        audit = _resume_audit(out, dataset, options, report_settings, link)
    else:
        audit = find(dataset, **options, **report_settings, process_group=process_group)
        if process_group.rank:
            return {}
        audit.write(out, link)

    if model and (reason := get_training_error(audit)):
        logger.warning(f"No model was trained. {reason}")
    elif model:
        logger.info(f"The findings are ready in {out / PAGE}. Training a model on the corrected set.")
        choices: dict[str, Any] = {"config": config, "cfg_options": cfg_options, "device": device, "seed": seed}
        with suspend_process_group():
            train(audit, check_output_directory(out, "model"), compare=compare, backbone=network, **choices)
        if audit.validation:
            audit.update(out)
    return audit.summary()


def _resume_audit(
    out: Path, dataset: Dataset, options: Mapping[str, Any], report_settings: Mapping[str, Any], link: bool
) -> Audit:
    """Load the audit in ``out``, which ``options`` must have shaped, and give it any new ``report_settings``."""
    audit = load_audit(out, dataset)
    # A model that an audit's settings do not mention took no part in it, and is not downloaded to compare.
    unused_models = {name: NONE for name in ("detector", "segmenter") if name not in audit.settings}
    settings = load_inputs(dataset, **{**options, **unused_models}).settings
    if "split" not in audit.settings:  # Such an audit covers only the chosen splits.
        settings["contents"] = dataset.digest()
    _refuse_changes(out, audit.settings | {"link": audit.link}, settings, link)
    updated = audit.settings | {name: value for name, value in report_settings.items() if value is not None}
    if updated != audit.settings:
        audit.settings = updated
        audit.update(out)
    return audit


def _refuse_changes(out: Path, stored: Mapping[str, Any], settings: Mapping[str, Any], link: bool) -> None:
    if "algorithm" not in stored:
        logger.warning(f"{out} does not record its settings, so its findings stay as they are, whatever the flags.")
        stored = {"contents": stored["contents"]} if stored.get("contents") else {}
    for name, value in {"algorithm": settings["algorithm"], **settings, "link": link}.items():
        if stored.get(name, value) != value:
            change = CHANGES.get(name, f"--{name} has changed")
            raise UsageError(f"{change} since {out} was written. Run again with another --out.")
