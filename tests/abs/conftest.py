import pytest
import torch

from apt_bench import Abs
from apt_bench.synth.digits import Digits, load_digits


@pytest.fixture(scope="session")
def three_digits():
    """The real 3s, 5s and 8s, which look alike."""
    digits, kept = load_digits(), torch.tensor([3, 5, 8])

    def part(images, labels):
        rows = torch.isin(labels, kept)
        return images[rows], torch.searchsorted(kept, labels[rows])

    train, test = part(digits.train_images, digits.train_labels), part(digits.test_images, digits.test_labels)
    return Digits(*train, *test, classes=("3", "5", "8"))


@pytest.fixture(scope="session")
def small_abs(three_digits):
    return Abs.train(three_digits, steps=150, samples=300, latent_steps=15)


@pytest.fixture(scope="session")
def held_out(three_digits):
    return three_digits.test_images[:60], three_digits.test_labels[:60]
