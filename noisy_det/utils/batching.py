"""Split work into batches, prepare it on worker threads, and move it between the CPU and a device."""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

WORKER_COUNT = min(os.cpu_count() or 1, 8)
Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch_results(
    function: Callable[[Item], Result], items: Iterable[Item], lookahead: int = WORKER_COUNT
) -> Iterator[Result]:
    """Yield ``function(item)`` in order, while worker threads compute the next ``lookahead`` results."""
    pool = ThreadPoolExecutor(min(WORKER_COUNT, lookahead))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > lookahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_threaded(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        return list(pool.map(function, items))


def split_by_cost(items: Iterable[Item], get_cost: Callable[[Item], float], max_cost: float) -> list[list[Item]]:
    """Split ``items``, in order, into batches that cost at most ``max_cost`` or have one item."""
    batches: list[list[Item]] = []
    batch_cost = float("inf")
    for item in items:
        cost = get_cost(item)
        batch_cost += cost
        if batch_cost > max_cost:
            batches.append([])
            batch_cost = cost
        batches[-1].append(item)
    return batches


def map_batched(
    function: Callable[[list[Item]], Iterable[Result]],
    items: Sequence[Item],
    get_shape: Callable[[Item], Hashable],
    get_cost: Callable[[Item], float],
    max_cost: float,
) -> list[Result]:
    """Return one result for each item. ``function`` receives batches of equal shape that cost up to ``max_cost``."""
    groups: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(get_shape(item), []).append(index)
    results: dict[int, Result] = {}
    for group in groups.values():
        for batch in split_by_cost(group, lambda index: get_cost(items[index]), max_cost):
            results.update(zip(batch, function([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue the copy without waiting for earlier kernels. Only CUDA keeps the source valid until it is read."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def copy_to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors of one type and device to the CPU, with one synchronisation."""
    if not tensors or tensors[0].device.type == "cpu":
        return list(tensors)
    parts = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
