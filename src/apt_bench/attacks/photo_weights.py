"""A private copy of a generator's tuned tensors for each photo of a batch, with its optimiser."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.adam import adam

from apt_bench.generators.protocol import Weights


class PhotoWeights:
    """Adam is elementwise, so photos that share a batch do not affect each other."""

    def __init__(
        self, untouched: Weights, photos: int, betas: tuple[float, float], damping: float = 0
    ) -> None:
        """`damping` is Adam's ε, in units of the mean gradient: what matters little then moves little."""
        self._untouched, self._betas, self._damping = untouched, betas, damping
        self.tuned = {
            name: weight.clone(memory_format=torch.contiguous_format).requires_grad_()
            for name, weight in self._spread(photos).items()
        }
        self._means = [torch.zeros_like(weight) for weight in self.tuned.values()]
        self._squares = [torch.zeros_like(weight) for weight in self.tuned.values()]
        self._steps = [weight.new_zeros(()) for weight in self.tuned.values()]

    @property
    def untouched(self) -> Weights:
        return self._spread(len(self._means[0]))

    def descend(self, loss: Tensor, lr: float | Mapping[str, float]) -> None:
        """`lr` is one for all tensors, or one for each by name."""
        weights = list(self.tuned.values())
        # The fused kernel ignores strides.
        gradients = [one.contiguous() for one in torch.autograd.grad(loss, weights, materialize_grads=True)]
        for gradient in gradients if self._damping else ():
            sizes = gradient.abs().flatten(1).mean(1).clamp(min=torch.finfo(gradient.dtype).tiny)
            gradient /= sizes.view(-1, *[1] * (gradient.ndim - 1))
        groups: dict[float, list[int]] = {}
        for index, name in enumerate(self.tuned):
            groups.setdefault(lr[name] if isinstance(lr, Mapping) else lr, []).append(index)
        for own_lr, members in groups.items():
            *tensors, steps = (
                [column[index] for index in members]
                for column in (weights, gradients, self._means, self._squares, self._steps)
            )
            with torch.no_grad():
                adam(
                    tensors[0],
                    tensors[1],
                    tensors[2],
                    tensors[3],
                    [],
                    steps,
                    fused=True,
                    amsgrad=False,
                    beta1=self._betas[0],
                    beta2=self._betas[1],
                    lr=own_lr,
                    weight_decay=0.0,
                    eps=self._damping or 1e-8,
                    maximize=False,
                )

    @contextmanager
    def averaged(self, decay: float) -> Iterator[Callable[[], None]]:
        """Call what this yields after each step. The weights end at the moving average of those iterates."""
        means: dict[str, Tensor] = {}

        @torch.no_grad()
        def note_iterate() -> None:
            for name, weight in self.tuned.items() if decay else ():
                means[name] = weight.lerp(means.get(name, weight), decay)

        yield note_iterate
        self.tuned |= {name: mean.requires_grad_() for name, mean in means.items()}

    @torch.no_grad()
    def pull_back(self, shares: Tensor) -> None:
        """Keeps this share of each photo's change, and of the length of its later steps."""
        for (name, weight), square in zip(self.tuned.items(), self._squares, strict=True):
            share = shares.view(-1, *[1] * (weight.ndim - 1))
            weight.lerp_(self._untouched[name], 1 - share)
            square /= share**2

    def keep(self, rows: Tensor) -> None:
        """Drops the photos that are finished."""
        self.tuned = {name: weight.detach()[rows].requires_grad_() for name, weight in self.tuned.items()}
        self._means = [mean[rows] for mean in self._means]
        self._squares = [square[rows] for square in self._squares]

    def _spread(self, photos: int) -> Weights:
        return {name: weight.expand(photos, *weight.shape) for name, weight in self._untouched.items()}
