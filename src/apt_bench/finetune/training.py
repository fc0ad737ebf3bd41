"""The training loop, on tensors: any image size, and any network that takes [0, 1] and returns logits."""

import io
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, TensorDataset, default_collate

from apt_bench.attacks.descent import Ball, seeded_rngs
from apt_bench.attacks.losses import log_odds
from apt_bench.finetune.options import Pgd, TrainingOptions
from apt_bench.finetune.workers import Workers, join_workers
from apt_bench.models.building import failures_explained
from apt_bench.models.classifier import DTYPES
from apt_bench.runtime.console import note, progress_bar
from apt_bench.runtime.device import computing_in
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import seed_for, write_atomically
from apt_bench.runtime.read_ahead import read_ahead


@runtime_checkable
class Examples(Protocol):
    """For examples that come a batch at a time, or that change from epoch to epoch."""

    def __len__(self) -> int: ...

    def batch(self, epoch: int, indices: Tensor) -> tuple[Tensor, Tensor]:
        """B x C x H x W images in [0, 1] and B labels. It is called from threads."""
        ...


@dataclass(frozen=True)
class DatasetExamples:
    dataset: Dataset[tuple[Tensor, ...]]

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def batch(self, epoch: int, indices: Tensor) -> tuple[Tensor, Tensor]:
        if type(self.dataset) is TensorDataset:
            images, labels = self.dataset[indices]
        else:
            images, labels = default_collate([self.dataset[index] for index in indices.tolist()])
        return images, labels


@dataclass(frozen=True)
class Share:
    """One worker's part of one step. It is empty where there are more workers than examples."""

    step: int
    epoch: int
    indices: Tensor
    places: Tensor
    """How many examples the run has taken before each of these."""
    total: int
    """The size of the whole batch."""


def shuffled(count: int, *seed: object) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed_for(*seed)))


def shares(count: int, options: TrainingOptions, workers: Workers, first_step: int) -> Iterator[Share]:
    per_epoch = options.steps_per_epoch(count)
    for epoch in range(first_step // per_epoch, options.epochs):
        order = shuffled(count, options.seed, "order", epoch)
        # Batches of nearly equal size: a last batch of one would take a full step on a single example.
        for step, batch in enumerate(torch.arange(count).tensor_split(per_epoch), epoch * per_epoch):
            if step >= first_step:
                mine = batch.tensor_split(workers.count)[workers.rank]
                yield Share(step, epoch, order[mine], epoch * count + mine, len(batch))


SAVE_SECONDS = 30.0
WORK_PER_SAVE = 20
"""A large network is saved more seldom, so that saving takes at most a twentieth of the time."""


@dataclass
class Checkpoint:
    path: Path
    settings: str
    network: nn.Module
    optimizer: torch.optim.Optimizer
    due: float = field(default_factory=lambda: time.monotonic() + SAVE_SECONDS)

    def restore(self) -> int:
        """The number of steps already taken."""
        if not self.path.exists():
            return 0
        with failures_explained(f"resume from {self.path}; delete it to start again"):
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            if state["settings"] != self.settings:
                raise InputError(f"{self.path} is from a run with other settings. Delete it to start again.")
            self.network.load_state_dict(state["network"])
            self.optimizer.load_state_dict(state["optimizer"])
            return int(state["steps"])

    def save_if_due(self, steps: int) -> None:
        if (start := time.monotonic()) >= self.due:
            self.save(steps)
            end = time.monotonic()
            self.due = end + max(SAVE_SECONDS, WORK_PER_SAVE * (end - start))

    def save(self, steps: int) -> None:
        state = {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        # Through memory, since `torch.save` reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save(state | {"settings": self.settings, "steps": steps}, buffer)
        write_atomically(self.path, buffer.getvalue())


__all__ = ["Pgd", "TrainingOptions", "train"]

RATE_WARMUP = 0.1
LONGEST_GRADIENT = 1.0
PGD_REACH = 2.5
"""The PGD steps together cover this many radii: enough to cross the ball from any start."""
BATCHES_AHEAD = 4


def train(
    network: nn.Module,
    examples: Dataset[tuple[Tensor, ...]] | Examples,
    options: TrainingOptions,
    *,
    checkpoint: str | Path | None = None,
    at_once: int | None = None,
    description: str = "Training",
) -> None:
    """Trains the parameters that require gradients, in place on their device, and ends in eval mode.

    `examples` holds (C x H x W image in [0, 1], label) pairs; a `TensorDataset` is read a batch at a time.
    The same call gives the same weights, also when it goes on from `checkpoint`, a file that it keeps up to
    date and leaves behind. Under `torchrun` every worker calls it, and all end with the same weights.
    `at_once` caps the examples in one pass, to save memory.
    """
    source = examples if isinstance(examples, Examples) else DatasetExamples(examples)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    if not (weights and len(source)):
        raise InputError("Training needs examples, and a network with parameters that require gradients.")
    device = weights[0].device
    workers = join_workers(device)
    # Biases and the scales of norms do not decay.
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, options.rate, foreach=True)
    steps = options.epochs * options.steps_per_epoch(len(source))
    settings = f"{options} on {len(source)}"
    saved = Checkpoint(Path(checkpoint), settings, network, optimizer) if checkpoint else None
    taken = saved.restore() if saved else 0
    if taken and not workers.rank:
        note(f"Resuming after step {taken:,} of {steps:,}.")
    replica = DistributedDataParallel(network, find_unused_parameters=True) if workers.count > 1 else network
    stepper = _Stepper(
        network, replica, weights, optimizer, options, workers, steps, at_once or options.batch_size
    )

    def fetch(share: Share) -> tuple[Tensor, Tensor]:
        return source.batch(share.epoch, share.indices if len(share.indices) else torch.tensor([0]))

    remaining = shares(len(source), options, workers, taken)
    bar = progress_bar()
    bar.disable = workers.rank > 0
    with bar, torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        task = bar.add_task(description, total=steps, completed=taken, detail="")
        for share, batch in read_ahead(fetch, remaining, BATCHES_AHEAD, device):
            loss = stepper.step(share, *batch)
            if saved and not workers.rank:
                saved.save_if_due(share.step + 1)
            bar.update(task, advance=1, detail=f"epoch {share.epoch + 1}, loss {loss:.3f}")
    if saved and not workers.rank and taken < steps:
        saved.save(steps)
    workers.copy_from_first(list(network.buffers()))
    network.eval().zero_grad()


def scheduled(step: int, steps: int) -> float:
    """The share of the peak rate. It is above 0 on every step, so that a short run wastes none."""
    warmup = math.ceil(RATE_WARMUP * steps)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step + 1 - warmup) / (steps + 1 - warmup))) / 2


@dataclass
class _Stepper:
    network: nn.Module
    replica: nn.Module
    """`network`, wrapped to exchange gradients where there are several workers."""
    weights: list[nn.Parameter]
    optimizer: torch.optim.Optimizer
    options: TrainingOptions
    workers: Workers
    steps: int
    at_once: int

    def step(self, share: Share, images: Tensor, labels: Tensor) -> float:
        """Returns the whole batch's mean loss."""
        device = self.weights[0].device
        torch.manual_seed(seed_for(self.options.seed, "dropout", share.step, self.workers.rank))
        self.optimizer.zero_grad()
        total = torch.zeros(1, device=device)
        # A worker without examples still has to join the exchange, so it runs one that counts for nothing.
        busy = len(share.places) > 0
        passes = math.ceil(len(images) / self.at_once)
        tensors = (images.to(device), labels.to(device, torch.long), share.places)
        parts = zip(*(tensor.tensor_split(passes) for tensor in tensors), strict=True)
        for number, (inputs, targets, places) in enumerate(parts, 1):
            if self.options.pgd and busy:
                inputs = self._attacked(self.options.pgd, inputs, targets, places, share.step)
            self.network.train(self.options.train_mode and busy)
            more_to_come = isinstance(self.replica, DistributedDataParallel) and number < passes
            with self.replica.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
                logits = self._logits(self.replica, inputs)
                loss = busy * F.cross_entropy(logits, targets, reduction="sum") / share.total
                (loss * self.workers.count).backward()  # since the workers' gradients are averaged
            total += loss.detach()
        if self.workers.count > 1:
            dist.all_reduce(total)
        if not (nn.utils.clip_grad_norm_(self.weights, LONGEST_GRADIENT, foreach=True) + total).isfinite():
            raise InputError(
                f"The loss or its gradient was not finite at step {share.step + 1}. "
                "Train again with a lower rate, or in fp32."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = self.options.rate * scheduled(share.step, self.steps)
        self.optimizer.step()
        return float(total)

    def _logits(self, network: nn.Module, images: Tensor) -> Tensor:
        with computing_in(DTYPES[self.options.precision], images.device):
            logits: Tensor = network(images)
        return logits.float()

    def _attacked(self, pgd: Pgd, images: Tensor, labels: Tensor, places: Tensor, step: int) -> Tensor:
        # Evenly spread and decided by place, so that the number of workers changes nothing.
        clean_before, clean_after = ((places.double() + n) * self.options.clean_share for n in (0, 1))
        chosen = clean_before.floor() == clean_after.floor()
        if not chosen.any():
            return images
        radius = pgd.radius * min(1, (step + 1) / max(1, pgd.warmup * self.steps))
        ball, true = Ball(images[chosen], pgd.norm, radius), labels[chosen]
        seeds = places[chosen] + seed_for(self.options.seed, "start")
        # The attack sees the network as it will be scored, and leaves its statistics alone.
        self.network.eval()
        attacked = images.clone()
        attacked[chosen] = ball.minimise(
            lambda points: log_odds(self._logits(self.network, points), true),
            pgd.steps,
            PGD_REACH * radius / pgd.steps,
            ball.random_points(seeded_rngs(seeds.tolist())),
        )
        return attacked
