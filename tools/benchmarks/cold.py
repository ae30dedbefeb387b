"""Time ``clean`` on VOC from an empty cache without pretrained evidence, and the equivalent workflow with cleanlab."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faults
import record
from error_sets import Trial, write_coco
from timing import NOISY_DET, measure_cpu_and_memory

from noisy_det import data

FLAGS = "--no-model", "--detector", "none", "--segmenter", "none"
OURS = "`clean`"
AGAIN = "`clean` again, with 1% more images"
CLEANLAB = "Three trainings, then cleanlab"


def measure_clean(given: Path, images: Path, cache: Path) -> dict[str, float]:
    options = "--images", images, *FLAGS, "--out", tempfile.mkdtemp(dir=given.parent)
    settings = {"PYTHONPATH": str(record.ROOT), "OMP_NUM_THREADS": "1", "NOISY_DET_CACHE": str(cache)}
    return measure_cpu_and_memory(NOISY_DET, "clean", given, *options, **settings)


def run_cleanlab_workflow(given: Path, images: Path) -> None:
    """Compute out-of-fold predictions for every image, and score them with cleanlab's defaults."""
    import cleanlab_ranking
    from cleanlab.object_detection.rank import get_label_quality_scores

    dataset = data.load(given, images=images)
    built = Trial(dataset.classes, dataset.images, dataset.images, 0)
    cleanlab_ranking.write_predictions(built, given.parent, (cleanlab_ranking.UNSEEN,))
    get_label_quality_scores(
        *cleanlab_ranking.read_inputs(built, given.parent / cleanlab_ranking.UNSEEN)[1:], verbose=False
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the parent directory of the data sets")
    parser.add_argument("--images", type=int, default=2500, help="the number of images (default: all 2,500)")
    args = parser.parse_args()
    dataset = data.load(args.data.resolve() / "VOCdevkit/VOC2007")
    origin = record.describe_origin()
    given = faults.inject_faults(dataset.images[: args.images], seed=0)[0]
    images = dataset.images[0].file.parent
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        partial_path, full_path, cache = (Path(directory, name) for name in ("partial.json", "full.json", "cache"))
        write_coco(partial_path, dataset.classes, given[: round(len(given) / 1.01)])
        write_coco(full_path, dataset.classes, given)
        script = (
            f"import cold, pathlib; cold.run_cleanlab_workflow(*map(pathlib.Path, {[str(partial_path), str(images)]}))"
        )
        settings = {
            "OMP_NUM_THREADS": "1",
            "NOISY_DET_CACHE": f"{directory}/cleanlab",
            "PYTHONPATH": ":".join(sys.path),
        }
        peer = pool.submit(measure_cpu_and_memory, sys.executable, "-c", script, **settings)
        runs = {OURS: measure_clean(partial_path, images, cache), AGAIN: measure_clean(full_path, images, cache)}
        runs[CLEANLAB] = peer.result()
    record.save("cold", origin | {"images": len(given)} | runs)
    rows = [[name, f"{usage['cpu_minutes']:.1f}", f"{usage['peak_gb']:.1f} GB"] for name, usage in runs.items()]
    record.publish("cold", [["Run", "CPU minutes", "Peak memory"], *rows])


if __name__ == "__main__":
    main()
