import io

import pytest
from PIL import Image


def swatch(shade):
    """A tiny PNG of one grey, by which a test knows which file was read."""
    buffer = io.BytesIO()
    Image.new("L", (2, 2), shade).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture
def png():
    return swatch


@pytest.fixture
def folder_of(tmp_path):
    """Makes a folder in which the n-th named file has the shade n."""

    def make(*names, root="photos"):
        for shade, name in enumerate(names):
            path = tmp_path / root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(swatch(shade % 256))
        return tmp_path / root

    return make
