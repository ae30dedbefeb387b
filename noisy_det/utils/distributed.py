"""Shard work across the processes of a ``torch.distributed`` run. Every process receives all results."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

TIMEOUT = timedelta(days=14)
GATHER_BATCH_SIZE = 256  # Results that a process sends in one message.
Item = TypeVar("Item")
Result = TypeVar("Result")


class ProcessGroup:
    """The processes of ``group``, or a single process. Results are pickled, so their tensors must be on the CPU."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1

    @classmethod
    def from_default_group(cls) -> "ProcessGroup":
        """Call this on every rank of the default process group, if there is one."""
        if (
            not (torch.distributed.is_available() and torch.distributed.is_initialized())
            or torch.distributed.get_world_size() == 1
        ):
            return cls()
        # NCCL aborts a collective after minutes. Gloo accepts a long timeout, and still detects a rank that exits.
        return cls(torch.distributed.new_group(backend="gloo", timeout=TIMEOUT))

    def map_sharded(self, work: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]) -> list[Result]:
        """Return one result for each item. ``work`` receives this rank's shard, and yields its results in order."""
        shard_results = iter(work(items[self.rank :: self.size]))
        results = list[Result]()
        while len(results) < len(items):
            parts = self._gather(list(islice(shard_results, GATHER_BATCH_SIZE)))
            results += [part[index] for index in range(len(parts[0])) for part in parts if index < len(part)]
        next(shard_results, None)  # Exhausts the iterator, which closes its progress bar.
        return results

    def run_on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Call ``work`` on rank 0 only, and return its result on every rank."""
        return self._gather(None if self.rank else work())[0]

    def _gather(self, value: Any) -> list[Any]:
        gathered = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(gathered, value, self.group)
        return gathered


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Under ``torchrun``, initialise the default process group and select this rank's GPU."""
    if not (torch.distributed.is_available() and torch.distributed.is_torchelastic_launched()):
        yield SINGLE_PROCESS
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.distributed.init_process_group("gloo", timeout=TIMEOUT)
    try:
        yield ProcessGroup(torch.distributed.group.WORLD)
    finally:
        torch.distributed.destroy_process_group()


@contextmanager
def suspend_process_group() -> Iterator[None]:
    """Hide the default process group, so that a runner, a barrier or SyncBN does not block on the other ranks."""
    group: Any = torch.distributed.group if torch.distributed.is_available() else SimpleNamespace(WORLD=None)
    world = group.WORLD
    group.WORLD = None
    try:
        yield
    finally:
        group.WORLD = world
