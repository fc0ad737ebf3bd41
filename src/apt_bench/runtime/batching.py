"""How many photos to edit at once."""

from collections.abc import Callable, Sequence

import torch

from apt_bench.runtime.console import note
from apt_bench.runtime.errors import EnvironmentFailure

MAX_BATCH = 32
MEMORY_SHARE = 0.7


class Batcher:
    """On a GPU the first photo measures what one costs in memory."""

    def __init__(self, device: torch.device, size: int | None = None, on_cpu: int = 1) -> None:
        self.size = size or (on_cpu if device.type == "cpu" else 1)
        self._device = device
        self._measuring = size is None and device.type == "cuda"

    def map[Item, Output](
        self, work: Callable[[Sequence[Item]], list[Output]], items: Sequence[Item]
    ) -> list[Output]:
        """Halves the batch whenever it does not fit."""
        outputs: list[Output] = []
        while batch := items[len(outputs) : len(outputs) + self.size]:
            try:
                outputs += self._measured(work, batch) if self._measuring else work(batch)
                continue
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise EnvironmentFailure(
                        f"One photo does not fit in the memory of {self._device}. Free some and run the same "
                        "command again, or set CUDA_VISIBLE_DEVICES= to use the CPU."
                    ) from None
            # Outside the handler, whose traceback would keep the failed batch's tensors alive.
            self.size = len(batch) // 2
            torch.cuda.empty_cache()
            note(f"Out of memory with {len(batch)} photos at once; going on with {self.size}.")
        return outputs

    def _measured[Item, Output](
        self, work: Callable[[Sequence[Item]], list[Output]], batch: Sequence[Item]
    ) -> list[Output]:
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_allocated(self._device)
        outputs = work(batch)
        per_photo = max(1, torch.cuda.max_memory_allocated(self._device) - before)
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self._device)
        self.size = max(1, min(MAX_BATCH, int(MEMORY_SHARE * free / per_photo)))
        self._measuring = False
        return outputs
