"""Threads that prepare the next items while the current one is in use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

GPU_DECODERS = 8


def read_ahead[Item, Done](
    work: Callable[[Item], Done], items: Iterable[Item], depth: int, device: torch.device | None = None
) -> Iterator[tuple[Item, Done]]:
    """Each item with `work(item)`, in order. Threads work on at most `depth` items beyond the current one.

    `device` is where a network runs meanwhile. Without one, the threads may take every core.
    """
    threads = None
    if device is not None:
        # On a CPU the decoders take their time from the network's own threads, so there are few.
        threads = GPU_DECODERS if device.type == "cuda" else max(1, torch.get_num_threads() // 2)
    pending: deque[tuple[Item, Future[Done]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append((item, pool.submit(work, item)))
            if len(pending) > depth:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for oldest, future in pending:
            yield oldest, future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_threads[Item, Done](
    work: Callable[[Item], Done], items: Sequence[Item], device: torch.device
) -> list[Done]:
    """`work` on each item of a batch, for which a GPU would otherwise wait longer than it computes."""
    if device.type == "cpu":
        return list(map(work, items))
    return [done for _, done in read_ahead(work, items, len(items), device)]
