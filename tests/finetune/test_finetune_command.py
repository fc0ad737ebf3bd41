"""What `finetune` trains on, and how it starts, resumes and refuses."""

import errno
import io
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import apt_bench
from apt_bench import FinetuneOptions, InputError, finetune_model, load_classifier
from apt_bench.benchmark.imageset import write_set
from apt_bench.finetune import training
from apt_bench.finetune.data import Mixture, Pictures, set_pictures
from apt_bench.finetune.folder import RunFolder
from apt_bench.photos.pixels import decode_png, encode_png, pixel_digest
from apt_bench.photos.tensors import to_pixels

OPTIONS = FinetuneOptions(epochs=2, batch_size=4, rate=1e-3, precision="fp32", augment=True)


def wrong_edits(classifier, image_set):
    rows = [row for row in image_set if row.status != "skipped"]
    guesses = classifier.predict(decode_png(row.image) for row in rows)
    return sum(guess != row.label for guess, row in zip(guesses, rows, strict=True))


def test_the_model_learns_the_edits_and_the_base_stays_as_it_was(edits, tmp_path):
    base = tiny.classifier()
    tuned = finetune_model(base, edits, out=tmp_path / "out", options=FinetuneOptions(epochs=15, rate=5e-3))
    assert wrong_edits(tuned, edits) == 0 < wrong_edits(base, edits)
    assert not any(weight.requires_grad for weight in base.network.parameters())
    assert torch.equal(tuned.network.network[1].running_var, base.network[1].running_var)


def test_an_epoch_has_each_edit_once_and_clean_photos_in_turn(edits, tmp_path):
    classes = ("fox", *reversed(tiny.CLASSES))
    twice = [picture for _ in range(2) for picture in set_pictures(edits, classes, with_edits=True)]
    mixture = Mixture(Pictures.write(tmp_path / "p?#.sqlite", twice), FinetuneOptions(clean_share=0.4))
    taken = Counter()
    for epoch in range(2):
        images, labels = mixture.batch(epoch, torch.arange(len(mixture)))
        taken.update(zip(map(pixel_digest, to_pixels(images)), (classes[n] for n in labels), strict=True))
    expected = {(pixel_digest(decode_png(row.image)), tiny.CLASSES[row.label]): 2 for row in edits}
    expected |= {(pixel_digest(decode_png(row.original)), tiny.CLASSES[row.label]): 1 for row in edits}
    assert taken == expected


def test_an_interrupted_run_resumes_to_the_same_weights(edits, tmp_path, monkeypatch, capsys):
    def run(name, options=OPTIONS, **arguments):
        return finetune_model(tiny.classifier(), edits, out=tmp_path / name, options=options, **arguments)

    calm, save = run("calm"), training.Checkpoint.save

    def die(self, steps):
        if steps == 4:
            save(self, steps)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training.Checkpoint, "save_if_due", die)
        run("killed")
    with pytest.raises(InputError, match="not a finished model"):
        load_classifier(tmp_path / "killed")
    with pytest.raises(InputError, match=r"an unfinished run with other settings \(rate\)"):
        run("killed", replace(OPTIONS, rate=0.1))
    with RunFolder(tmp_path / "killed").locked(), pytest.raises(InputError, match="Another run"):
        run("killed")
    assert run("killed").identity.weights == calm.identity.weights
    assert "Resuming after step 4 of 6" in capsys.readouterr().err
    assert not (tmp_path / "killed" / ".training").exists()


def test_a_finished_model_is_replaced_only_on_request(cli, factory, edits, tmp_path):
    out = tmp_path / "out"
    command = ["finetune", edits.folder, "--model", factory, "--out", out, "--epochs", 1]
    first = cli(*command)
    assert first.status == 0 and "trained on 8 photos" in first.out
    written = (out / "model.safetensors").stat().st_mtime_ns
    again = cli(*command)
    assert again.out == first.out and "already finished" in again.err
    other = cli(*command, "--seed", 1, "--rate", 0.01)
    assert other.status == 2 and "other settings (rate, seed)" in other.err
    onto_itself = cli("finetune", edits.folder, "--model", out, "--out", out, "--overwrite")
    assert onto_itself.status == 2 and "the model to be trained" in onto_itself.err
    assert (out / "model.safetensors").stat().st_mtime_ns == written
    replaced = cli(*command, "--rate", 0.01, "--overwrite")
    assert replaced.status == 0 and replaced.out != first.out


def test_pgd_trains_on_the_readable_photos(cli, factory, tmp_path):
    photos = tiny.photo_folder(tmp_path / "photos")
    (next(photos.iterdir()) / "broken.png").write_text("no picture")
    command = ["finetune", "--model", factory, "--images", photos, "--epochs", 1]
    attacked = cli(*command, "--out", tmp_path / "a" / "m", "--pgd", "8/255", "--pgd-steps", 1)
    assert "4 photos, 50% of them attacked" in attacked.err
    assert cli(*command, "--out", tmp_path / "b" / "m").status == 0
    assert len({load_classifier(tmp_path / name / "m").identity.weights for name in "ab"}) == 2
    listed = [json.loads(line) for line in (tmp_path / "a/m/photos.jsonl").read_text().splitlines()]
    assert {photo["pixels"] for photo in listed} == {pixel_digest(tiny.photo(n)) for n in range(4)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to train on"),
        (["sample"], "has classes that"),
        (["SET", "--pgd", "4"], "such as 4/255"),
        (["SET", "--pgd", "4/0"], "such as 4/255"),
        (["SET", "--pgd-steps", "2"], "without --pgd"),
        (["SET", "--clean-share", "1"], "below 1"),
        (["SET", "--rate", "nan"], "The rate"),
        (["SET", "--limit", "2"], "only to --images"),
        (["SET", "--images", "SET", "--clean-share", "0"], "no effect"),
        (["SET", "--out", "SET", "--overwrite"], "did not write"),
    ],
)
def test_a_wrong_request_writes_nothing(cli, factory, edits, tmp_path, arguments, message):
    arguments = [edits.folder if argument == "SET" else argument for argument in arguments]
    out = [] if "--out" in arguments else ["--out", tmp_path / "out"]
    refused = cli("finetune", "--model", factory, *out, *arguments)
    assert refused.status == 2 and message in refused.err
    assert not (tmp_path / "out").exists() and not (edits.folder / ".training").exists()


def test_two_torchrun_workers_train_as_one_does(cli, factory, edits, tmp_path):
    # Of the batches of 2, 2, 2, 2 and 1, the last leaves a worker idle.
    command = ["finetune", edits.folder, "--model", factory, "--epochs", "2", "--batch-size", "2"]
    command += ["--clean-share", "0.34", "--rate", "1e-3", "--precision", "fp32", "--out"]
    # The workers fork from a launcher that has done the slow imports.
    torchrun = "import apt_bench.finetune.run, timm, torch.distributed.run as run; run.main()"
    launch = [sys.executable, "-c", torchrun, "--nproc-per-node=2", "--start-method=fork", "--run-path"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch += [Path(apt_bench.__file__).with_name("__main__.py")]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            map(str, (Path(tiny.__file__).parent, Path(apt_bench.__file__).parents[1]))
        ),
        "GLOO_SOCKET_IFNAME": loopback,
    }
    both = subprocess.run(
        [*launch, *command, tmp_path / "two"], env=environment, capture_output=True, text=True, timeout=600
    )
    assert both.returncode == 0, both.stderr
    assert both.stdout.count("trained on 8 photos") == 1
    assert cli(*command, tmp_path / "one").status == 0
    base, one, two = (
        torch.nn.utils.parameters_to_vector(w.contiguous() for w in load_classifier(m).network.parameters())
        for m in (factory, tmp_path / "one", tmp_path / "two")
    )
    assert (two - one).norm() < 0.02 * (one - base).norm()


@pytest.mark.parametrize("links", [True, False])
def test_a_kill_anywhere_in_the_swap_leaves_a_model(factory, edits, tmp_path, monkeypatch, links):
    def run(out, seed):
        options = replace(OPTIONS, epochs=1, seed=seed)
        return finetune_model(factory, edits, out=out, options=options, overwrite=True).identity.weights

    def no_links(*_):
        raise PermissionError

    out, states, finish = tmp_path / "out", [], RunFolder.finish
    old = run(out, 0)
    if not links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)

    def watched(change):
        def after_a_snapshot(*arguments, **options):
            states.append(shutil.copytree(out, tmp_path / "killed" / str(len(states))))
            return change(*arguments, **options)

        return after_a_snapshot

    def finish_watched(folder, stage):
        with monkeypatch.context() as patch:
            for change in ("unlink", "replace", "rename", "hardlink_to"):
                patch.setattr(Path, change, watched(getattr(Path, change)))
            finish(folder, stage)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "finish", finish_watched)
        new = run(out, 1)
    loaded = [load_classifier(state).identity.weights for state in states]
    assert loaded == [old] + [new] * (len(states) - 1) and old != new
    for state in (states[0], states[3], states[-1]):
        assert run(state, 1) == new
        assert sorted(file.name for file in state.iterdir()) == sorted(file.name for file in out.iterdir())


def test_a_full_disk_gets_one_message_and_keeps_the_old_model(cli, factory, edits, tmp_path, monkeypatch):
    out = tmp_path / "out"
    command = ["finetune", edits.folder, "--model", factory, "--out", out, "--epochs", 1, "--overwrite"]
    assert cli(*command).status == 0
    old, open_file = load_classifier(out).identity, Path.open

    class Full(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    for room in count():
        files = count()

        def opened(path, mode="r", *rest, room=room, files=files, **options):
            full = "w" in mode and path.is_relative_to(out) and next(files) >= room
            return Full() if full else open_file(path, mode, *rest, **options)

        shutil.rmtree(out / ".training", ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", opened)
            run = cli(*command, "--seed", 1)
        if run.status == 0:
            break
        assert run.status == 3 and "ran out of space" in run.err and "Traceback" not in run.err
        assert load_classifier(out).identity == old
    assert room > 4 and load_classifier(out).identity != old


def panel_set(folder, like, size):
    def shrunk(png):
        return encode_png(np.array(Image.fromarray(decode_png(png)).resize((size, size))))

    rows = [
        replace(
            row,
            original=shrunk(row.original),
            image=shrunk(row.image),
            fooled_sources=(row.status == "fooled",) * 2,
        )
        for row in like
    ]
    sources = (tiny.classifier(0).identity, tiny.classifier(1).identity)
    settings = like.manifest.settings.model_copy(update={"size": size, "sources": sources})
    return write_set(folder, folder.name, settings, rows)


@pytest.mark.parametrize(("sizes", "side"), [([48], 48), ([48, 300], tiny.PREPROCESSING.resize)])
def test_panel_sets_of_any_size_train_together_with_photos(edits, tmp_path, monkeypatch, sizes, side):
    sets = [panel_set(tmp_path / f"set-{size}", edits, size) for size in sizes]
    shapes, batch = set(), Mixture.batch

    def watched(*arguments):
        images, labels = batch(*arguments)
        shapes.add(images.shape[1:])
        return images, labels

    monkeypatch.setattr(Mixture, "batch", watched)
    photos = tiny.photo_folder(tmp_path / "photos", 10)
    tuned = finetune_model(tiny.classifier(), sets, out=str(tmp_path / "out"), images=photos, options=OPTIONS)
    assert shapes == {(3, side, side)}
    assert tuned.trained_on.has(tiny.photo(9)) and not tuned.trained_on.has(tiny.photo(10))


def test_a_file_in_the_way_is_named(factory, edits, tmp_path):
    with pytest.raises(InputError, match="a file is in the way"):
        finetune_model(factory, edits, out=tmp_path / "net.py" / "out")


def test_a_sets_name_gives_its_photos_in_a_named_workspace(cli, factory, tmp_path):
    tiny.image_set(tmp_path / "other" / "sets" / "mine", 3)
    command = ["finetune", "--model", factory, "--epochs", 1, "--out", tmp_path / "tuned"]
    assert "trained on 3 photos" in cli(*command, "--images", "mine", "--workspace", tmp_path / "other").out
