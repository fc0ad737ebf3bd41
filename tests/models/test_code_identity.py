"""A model's identity changes with the code that it runs, and with nothing else."""

import sys
from functools import partial

import pytest
import tiny
import torch
from torch import nn

from apt_bench.models.loading import ModelOptions, load_classifier

OPTIONS = ModelOptions(classes=tiny.CLASSES, preprocess=tiny.PREPROCESSING)
NOTEBOOK = """
import dataclasses, logging, threading, tiny, torch

GAIN, log = 2, logging.getLogger("net")

@dataclasses.dataclass
class Config:
    shift: float = 3

def helper(x, power=1):
    return x ** power + 4

class Net(torch.nn.Module):
    FLOOR = -50

    def __init__(self):
        super().__init__()
        self.body, self.config, self.lock = tiny.network(), Config(), threading.Lock()
        self.temperature, self.offset, self.tags = 6, torch.full((5,), 7.0), {"a", "b"}
        self.register_buffer("mask", torch.full((5,), 8.0), persistent=False)
        self.body.register_forward_hook(lambda layer, inputs, output: output * 9)

    @torch.enable_grad()
    def forward(self, images):
        log.debug("running")
        logits = helper(self.body(images.flip(-1))) * GAIN / self.temperature + self.config.shift
        return (logits * self.mask + self.offset).clamp(min=self.FLOOR)
"""


def identity(model):
    return load_classifier(model, OPTIONS).identity


def from_notebook(source, cell="<ipython-input-1>"):
    scope = {"__name__": "__main__"}
    exec(compile(source, cell, "exec"), scope)
    return identity(scope["Net"]())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("flip(-1)", "flip(-2)"),
        ("* GAIN", "+ GAIN"),
        ("log = 2", "log = 1"),
        ("float = 3", "float = 1"),
        ("+ 4", "+ 1"),
        ("power=1", "power=2"),
        ("-50", "-10"),
        ("= 6", "= 1"),
        ("7.0", "1.0"),
        ("8.0", "1.0"),
        ("* 9", "* 1"),
    ],
)
def test_a_change_in_a_notebook_makes_another_identity(old, new):
    before, after = from_notebook(NOTEBOOK), from_notebook(NOTEBOOK.replace(old, new))
    assert before.weights == after.weights and before.variant != after.variant


def test_running_the_same_cell_again_does_not():
    assert from_notebook(NOTEBOOK) == from_notebook("# a comment\n" + NOTEBOOK, "<ipython-input-2>")


def test_a_method_that_was_replaced_counts(monkeypatch):
    network = tiny.network()
    seen = [identity(network)]
    for slope in (0.1, 0.2):
        network[2].forward = partial(nn.functional.leaky_relu, negative_slope=slope)
        seen.append(identity(network))
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.abs())
    assert len({*seen, identity(tiny.network())}) == 4


def test_weights_outside_the_state_dict_tell_models_apart():
    class Hiding(nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.members = [tiny.network(seed)]

        def forward(self, images):
            return self.members[0](images)

    assert identity(Hiding(0)).weights == identity(Hiding(0)).weights != identity(Hiding(1)).weights


def test_generated_code_counts():
    def with_activation(layer):
        network = tiny.network()
        network[2] = layer
        return identity(torch.fx.symbolic_trace(network))

    assert with_activation(nn.ReLU()) == with_activation(nn.ReLU()) != with_activation(nn.Tanh())


LIBRARY = """
import tiny, torch

class Net(torch.nn.Sequential):
    def forward(self, images):
        from ..ops import scaling

        return scaling.scale(super().forward(images))

def make():
    return Net(tiny.network())
"""


@pytest.mark.parametrize("as_factory", [True, False])
def test_a_change_anywhere_on_the_python_path_counts(tmp_path, monkeypatch, as_factory):
    files = {
        "app/m.py": "from lab.nets.small import make as build",
        "path/lab/nets/small.py": LIBRARY,
        "path/lab/ops/__init__.py": "",
        "path/lab/ops/scaling.py": "import lab_constants\nscale = lambda x: x * lab_constants.GAIN",
        "path/lab_constants.py": "GAIN = 1",
        "path/lab/unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "path")

    def loaded():
        if as_factory:
            return identity(f"{tmp_path}/app/m.py:build")
        from lab.nets.small import make

        return identity(make())

    try:
        first = loaded()
        (tmp_path / "path/lab/unused.py").write_text("X = 1")
        assert loaded() == first
        (tmp_path / "path/lab_constants.py").write_text("GAIN = -1")
        assert loaded() != first
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "lab_constants")]:
            del sys.modules[name]
