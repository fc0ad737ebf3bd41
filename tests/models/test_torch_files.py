"""Files in torch's format from before 1.6 give the same tensors, and run no code."""

import io
from pathlib import Path
from pickle import UnpicklingError

import pytest
import torch

from apt_bench.models.checkpoints import read_checkpoint
from apt_bench.models.torch_files import load_plain
from apt_bench.runtime.errors import InputError


def old_format(content):
    stream = io.BytesIO()
    torch.save(content, stream, _use_new_zipfile_serialization=False)
    return stream.getvalue()


def test_every_type_and_view_keeps_its_values():
    base = torch.arange(24.0).view(4, 6)
    types = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool
    content = {str(dtype): base.to(dtype) for dtype in types}
    content |= {"base": base, "view": base.T[1:, ::2], "empty": torch.zeros(0), "none": None}
    content |= {"many": [torch.tensor(index) for index in range(300)]}  # past the memo's one-byte numbers
    loaded = load_plain(io.BytesIO(old_format(content)))
    assert loaded.pop("none") is content.pop("none")
    torch.testing.assert_close(loaded, content, rtol=0, atol=0)


def test_a_file_from_python_2_and_a_gpu_is_read():
    import lpips

    heads = load_plain(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth")
    assert [head.shape[1] for head in heads.values()] == [64, 128, 256, 512, 512]


def test_a_file_that_is_cut_anywhere_is_refused():
    content = old_format({"weight": torch.ones(3), "bias": torch.ones(2)})
    for length in range(len(content)):
        with pytest.raises(UnpicklingError):
            load_plain(io.BytesIO(content[:length]))


def test_code_is_not_run(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    for content in ({"weight": torch.ones(1), "extra": Touching()}, torch.nn.Linear(1, 1)):
        (tmp_path / "old.pt").write_bytes(old_format(content))
        with pytest.raises(InputError, match="could run code"):
            read_checkpoint(tmp_path / "old.pt")
    assert not (tmp_path / "touched").exists()
