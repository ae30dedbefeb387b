"""The score of each annotation's label in recent epochs."""

from collections.abc import Sequence

from mmdet.structures import DetDataSample
from mmengine.dist import all_gather_object


class ScoreHistory:
    """The last few scores of each annotation, the same on every rank.

    An annotation is identified by its image's path and its index in the image's list, so the pipeline must neither
    drop nor reorder boxes. Resizing, flipping and colour changes are fine.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.scores: dict[str, list[float]] = {}
        self._pending: dict[str, float] = {}

    def record(self, samples: Sequence[DetDataSample], scores: Sequence[float]) -> None:
        self._pending.update(zip(_get_keys(samples), scores, strict=True))

    def get_scores(self, samples: Sequence[DetDataSample]) -> list[list[float]]:
        """Return each annotation's committed scores, oldest first."""
        return [self.scores.get(key, []) for key in _get_keys(samples)]

    def commit(self) -> None:
        """Add what all ranks have recorded since the last commit. Every rank must call this."""
        pending = {key: score for rank_scores in all_gather_object(self._pending) for key, score in rank_scores.items()}
        for key, score in pending.items():
            self.scores[key] = [*self.scores.get(key, []), score][-self.length :]
        self._pending = {}


def _get_keys(samples: Sequence[DetDataSample]) -> list[str]:
    return [f"{sample.img_path}#{row}" for sample in samples for row in range(len(sample.gt_instances))]
