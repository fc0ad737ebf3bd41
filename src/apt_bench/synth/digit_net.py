"""A small CNN for 28 x 28 digits."""

from torch import Tensor, nn


class DigitNet(nn.Module):
    """B x (1 or 3) x 28 x 28 in [0, 1] to B x classes. Colour is averaged to grey."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, 128),
            nn.ReLU(),
        )
        self.head = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images.mean(1, keepdim=True)))
        return logits
