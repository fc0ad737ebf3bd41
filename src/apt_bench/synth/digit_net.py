"""A small CNN for 28 x 28 digits."""

import torch
from torch import Tensor, nn

FEATURES = 1024
"""More than an image has pixels, so that a representation can pin its image down."""


class DigitNet(nn.Module):
    """B x (1 or 3) x 28 x 28 in [0, 1] to B x classes. Colour is averaged to grey."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _halving(1, 16),
            _halving(16, 32),
            _halving(32, 64),
            nn.Flatten(),
            nn.Linear(64 * 4 * 4, FEATURES, bias=False),
            nn.BatchNorm1d(FEATURES),
            nn.ReLU(),
        )
        self.head = nn.Linear(FEATURES, classes)
        # Pooling is several times as fast in this layout.
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images.mean(1, keepdim=True)))
        return logits


def _halving(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True))
