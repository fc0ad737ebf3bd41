"""The rows that need StyleGAN-XL or Stable Diffusion, on tiny networks of the same kind."""

from pathlib import Path

import pytest
import tiny
from generate.conftest import snapshot  # noqa: F401 (a fixture)
from generate.test_generators import pipeline  # noqa: F401 (a fixture)

from apt_bench import ImageSet
from apt_bench.photos.classes import imagenet_classes

AUXILIARY = """
import tiny

def build():
    network = tiny.network(7, 1000)
    network.preprocess = tiny.PREPROCESSING
    return network
"""


@pytest.fixture
def on_imagenet(tmp_path):
    model = tiny.classifier(classes=imagenet_classes())
    model.network[-1].bias[7] += 3  # so that it is right on song's sample too
    return {"models": [model], "images": tiny.photo_folder(tmp_path / "imagenet", 1, model), "size": 64}


def stored(row):
    image_set = ImageSet.open(Path(row["Distance"].set))
    return image_set.manifest.settings, next(iter(image_set))


@pytest.mark.parametrize("pipeline", ["epsilon"], indirect=True)
def test_figure1_runs_diffusion_and_song(run, on_imagenet, snapshot, pipeline, tmp_path):  # noqa: F811
    (tmp_path / "auxiliary.py").write_text(AUXILIARY)
    diffusion = {"generator": pipeline, "steps": 1, "distance": 5}
    song = {"generator": snapshot, "steps": 2, "auxiliary": f"{tmp_path}/auxiliary.py:build"}
    params = {f"diffusion.{k}": v for k, v in diffusion.items()} | {f"song.{k}": v for k, v in song.items()}
    report = run(
        "figure1", recipes=["diffusion", "song"], params=params | {"precision": "fp32"}, **on_imagenet
    )
    for name, kind in (("diffusion", "edits"), ("song", "samples")):
        settings, row = stored(report.rows[name])
        assert (settings.kind, settings.size) == (kind, 64) and row.image != row.original
        assert report.rows[name]["Clear success on tiny-0"].n == 1
    assert report.pictures[0].is_file()


def test_figure4_runs_stylegan_with_and_without_its_discriminator(run, on_imagenet, snapshot):  # noqa: F811
    params = {"generator": snapshot, "inversion_steps": 1, "steps": 1, "distance": 5, "precision": "fp32"}
    rows = run("figure4", base="paper", params=params, **on_imagenet).rows
    assert all(row["Distance"].value > 0 for row in rows.values()) and len(rows) == 5
    assert [name for name, row in rows.items() if "discriminator" not in stored(row)[0].networks] == [
        "no-discriminator"
    ]
