"""Damaged, foreign and hostile checkpoints end in a clear error, within caps on time and memory."""

import gzip
import pickle
import pickletools
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from apt_bench.generators.stylegan import load_checkpoint
from apt_bench.generators.stylegan.checkpoint import DEIT, read_discriminator, read_synthesis
from apt_bench.generators.stylegan.records import Record
from apt_bench.generators.stylegan.unpickler import MAX_OPCODES, FormatError
from apt_bench.runtime.errors import InputError

FUZZ_ROUNDS = 12
HEADER = b"\x80\x04"


class Reduces:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def record_of(**fields):
    return Record.parse(pickle.dumps(fields))


def tensor_call(shape, strides, offset=0, storage=None):
    storage = storage or torch.zeros(64).__reduce_ex__(4)[1][0]
    return Reduces(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})


REFUSED_FILES = {
    "empty": (b"", "it is empty"),
    "zip archive": (b"PK\x03\x04" + bytes(100), "neither a pickle"),
    "list": (pickle.dumps([1]), "other than a dict"),
    "other dict": (pickle.dumps({"state_dict": {}}), "G_ema is missing"),
    "damaged gzip": (b"\x1f\x8b" + bytes(100), "gzip stream is damaged"),
    "gzip bomb": (gzip.compress(HEADER + bytes(2**22)), "expands to more than"),
    "huge memo index": (HEADER + b"}r\xff\xff\xff\xff.", "G_ema is missing"),
    "unset memo index": (HEADER + b"j\xff\xff\xff\x7f.", "does not exist"),
    "huge bytes": (HEADER + b"\x8e" + struct.pack("<Q", 2**40), "truncated"),
    "huge bytearray": (HEADER + b"\x96" + struct.pack("<Q", 2**40), "truncated"),
    "huge frame": (HEADER + b"\x95" + struct.pack("<Q", 2**40), "truncated"),
    "endless name": (HEADER + b"c" + b"x" * 1000, "overlong name"),
    "deep key": (HEADER + b"})" + b"\x85" * 100_000 + b"Ns.", "G_ema is missing"),
    "exponential key": (HEADER + b"})q\x00" + b"h\x00\x86q\x00" * 100 + b"Ns.", "G_ema is missing"),
    "cycle": (HEADER + b"}q\x00\x8c\x05G_emah\x00s.", "G_ema.z_dim is missing"),
    "opcode flood": (HEADER + b"(" * MAX_OPCODES, "pickle opcodes"),
}


@pytest.mark.parametrize("case", REFUSED_FILES)
def test_a_bad_file_gets_its_cause_and_a_remedy(case, tmp_path, capped):
    content, cause = REFUSED_FILES[case]
    (tmp_path / "bad.pkl").write_bytes(content)
    with capped(), pytest.raises(InputError, match=f"{cause}.*otherwise give"):
        load_checkpoint(tmp_path / "bad.pkl")


def test_a_truncated_snapshot_is_called_truncated(small_reference, tmp_path):
    for content in (small_reference.content[:-1], small_reference.path.read_bytes()[:100_000]):
        (tmp_path / "cut.pkl").write_bytes(content)
        with pytest.raises(InputError, match="it is truncated"):
            load_checkpoint(tmp_path / "cut.pkl")


def test_nothing_is_executed_at_the_top_or_inside_a_storage(tmp_path):
    marker = tmp_path / "executed"
    payload = Reduces(Path.touch, marker)
    storage = Reduces(torch.storage._load_from_bytes, pickle.dumps(payload) * 5 + bytes(8))
    record = record_of(payload=payload, weight=tensor_call((1,), (1,), storage=storage))
    with pytest.raises(FormatError, match="weight has a storage of an unknown type"):
        record.tensor("weight", 1)
    assert not marker.exists()
    pickle.loads(pickle.dumps(payload))
    assert marker.exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64])
def test_a_strided_view_is_read_as_torch_wrote_it(dtype):
    view = torch.arange(60).to(dtype).view(3, 4, 5)[1:, ::2].mT
    assert torch.equal(record_of(weight=view).tensor("weight", 2, 5, 2), view.float())


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_numpy_values_are_read_from_direct_globals(protocol):
    fields = {"size": np.array([36, 52]), "gain": np.float32(0.5), "objects": np.array([None, 1])}
    record = Record.parse(pickle.dumps(fields, protocol))
    assert (record.numbers("size", 2), record.positive("gain")) == ([36, 52], 0.5)
    with pytest.raises(FormatError, match="objects is not a finite number"):
        record.numbers("objects", 2)


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [
        ((2**20, 2**20), (0, 0), 0),
        ((2, 2), (2**30, 1), 0),
        ((2, 2), (-1, 1), 0),
        ((2, 2), (2, 1), -1),
        ((2, 2), (2, 1), 61),
        ((2, 2), (1,), 0),
        ((0, 2**39), (1, 1), 0),
    ],
)
def test_a_tensor_must_lie_within_its_storage(shape, strides, offset, capped):
    record = record_of(weight=tensor_call(shape, strides, offset))
    with capped(), pytest.raises(FormatError, match=r"larger than its storage|invalid shape or stride"):
        record.tensor("weight", None, None)


def test_one_storage_cannot_be_copied_without_limit():
    record = record_of(weight=torch.zeros(1000))
    with pytest.raises(FormatError, match="more than the file can hold"):
        [record.tensor("weight", 1000) for _ in range(10)]


def test_weights_must_be_finite():
    with pytest.raises(FormatError, match="weight holds values that are not finite"):
        record_of(weight=torch.tensor([1, torch.nan])).tensor("weight", 2)


def test_declared_layer_sizes_are_checked_before_anything_runs(small_reference, capped, monkeypatch):
    snapshot = Record.parse(small_reference.content)
    edits = [
        ("G_ema", "img_resolution", 2**20, "img_resolution is"),
        ("G_ema", "img_resolution", 128, "that the layers render"),
        ("G_ema.synthesis", "layer_names", ["L0_20_12"] * 1000, "distinct layer names"),
        ("G_ema.synthesis.input", "size", 10**6, "implausible feature map"),
        ("G_ema.synthesis.input", "channels", 8000, "has shape"),
        ("G_ema.synthesis.L1_36_12", "up_factor", 16, "implausible feature map"),
        ("G_ema.synthesis.L1_36_12", "down_factor", 0, "down_factor is 0"),
        ("G_ema.synthesis.L1_36_12", "padding", [10**6, -(10**6)] * 2, "padding is not"),
        (f"D.feature_networks.{DEIT}", "backbone", "resnet50", "backbones other than"),
        (f"D.feature_networks.{DEIT}.pretrained.model.blocks.0.attn", "num_heads", 5, "does not divide"),
    ]
    for path, name, value, message in edits:
        with monkeypatch.context() as patch, capped():
            patch.setitem(snapshot.child(path).fields, name, value)
            with pytest.raises(FormatError, match=message):
                read_synthesis(snapshot.child("G_ema"), max_features=2**24)
                read_discriminator(snapshot.child("D"), 32, 1000)
    with pytest.raises(FormatError, match="implausible feature map"):
        read_synthesis(snapshot.child("G_ema"), max_features=10_000)


def mutate(content, numbers, opcodes, storages, rng):
    """Nearly every byte is a weight, so aim at the structure instead."""
    mutant = bytearray(content)
    match rng.choice(["numbers", "numbers", "opcode", "storages", "splice"]):
        case "numbers":
            for position in rng.sample(numbers, rng.choice([1, 10])):
                mutant[position + 1] = rng.choice([0, 1, 2, 3, 127, 255])
        case "opcode":
            mutant[rng.choice(opcodes)] = rng.randrange(256)
        case "storages":
            for position in rng.sample(storages, 5):
                mutant[position + rng.randrange(110)] = rng.randrange(256)
        case "splice":
            first = rng.randrange(len(opcodes) - 20)
            del mutant[opcodes[first] : opcodes[first + rng.randrange(1, 20)]]
    return mutant


def test_a_mutated_snapshot_is_refused_or_runs(snapshot, tmp_path, capped):
    content, path = snapshot.content, tmp_path / "mutant.pkl"
    opcodes = [position for _, _, position in pickletools.genops(content)]
    numbers = [position for position in opcodes if content[position] in b"KMJG"]
    storages = [found.start() for found in re.finditer(b"\x07\x00\x00\x00storage", content)]
    refused = 0
    for seed in range(FUZZ_ROUNDS):
        path.write_bytes(mutate(content, numbers, opcodes, storages, random.Random(f"{snapshot.name}{seed}")))
        with capped():
            try:
                checkpoint = load_checkpoint(path)
            except InputError:
                refused += 1
                continue
            class_ids = torch.tensor([0])
            w = checkpoint.mapping(torch.ones(1, checkpoint.mapping.z_dim), class_ids)
            image = checkpoint.synthesis(w.expand(1, checkpoint.synthesis.num_ws, -1))
            assert image.shape == (1, 3, *[snapshot.checkpoint.synthesis.resolution] * 2), seed
            assert len(checkpoint.discriminator(image, class_ids)) == 2, seed
    assert 0 < refused < FUZZ_ROUNDS
