"""`eval` never scores a model on its training photos."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from PIL import Image

from apt_bench import (
    FinetuneOptions,
    ImageSet,
    InputError,
    ModelOptions,
    finetune_model,
    load_classifier,
    make_set,
    score,
)
from apt_bench.benchmark.imageset import write_set
from apt_bench.benchmark.workspace import SAMPLE
from apt_bench.models.seen import SeenPhotos, fingerprint
from apt_bench.photos.pixels import decode_png, encode_png
from apt_bench.photos.reading import read_photo

OPTIONS = FinetuneOptions(epochs=1, rate=1e-4)


@pytest.fixture
def tuned(factory, edits, tmp_path):
    finetune_model(factory, edits, out=tmp_path / "tuned", options=OPTIONS)
    return tmp_path / "tuned"


def set_of(folder, photos, like):
    """Other photos under the ids of the set `like`."""
    pngs = [encode_png(tiny.photo(number)) for number in photos]
    rows = [replace(row, original=png) for row, png in zip(like, pngs, strict=False)]
    return write_set(folder, folder.name, like.manifest.settings, rows)


def test_pixels_decide_and_not_ids(cli, tuned, edits, tmp_path, workspace):
    mixed = set_of(tmp_path / "mixed", [20, 7, 21, 0], edits)
    refused = cli("eval", mixed.folder, "--model", tuned, "--no-set-metrics")
    assert refused.status == 2
    assert "2 of its 4 photos" in refused.err and "(photo-1, photo-3)" in refused.err
    assert not workspace.store.results()
    assert len(score(str(tuned), set_of(tmp_path / "unseen", [20, 21], edits))) == 1


def test_every_route_to_the_weights_is_refused(cli, tuned, factory, edits, tmp_path, another_machine):
    def refused(*model):
        return (
            "was fine-tuned on 8 of" in cli("eval", edits.folder, "--no-set-metrics", "--model", *model).err
        )

    state = safetensors.torch.load_file(tuned / "model.safetensors")
    torch.save(state, tmp_path / "converted.pt")
    assert refused(factory, "--checkpoint", tmp_path / "converted.pt")
    assert refused(factory, "--baseline", tuned)
    module = tiny.network()
    module.load_state_dict(state)
    module.preprocess, module.classes = tiny.PREPROCESSING, tiny.CLASSES
    with pytest.raises(InputError, match="was fine-tuned"):
        score(module, edits)
    another_machine()
    copy = shutil.copy(tuned / "model.safetensors", tmp_path / "copy.safetensors")
    assert refused(factory, "--checkpoint", copy, "--name", "renamed")
    assert refused(factory, "--checkpoint", tuned)


@pytest.mark.parametrize("as_baseline", [False, True])
def test_a_set_that_was_only_found_is_left_out(cli, tuned, factory, edits, workspace, as_baseline):
    shutil.copytree(edits.folder, workspace.set_folder("edits"))
    rows = [
        replace(
            row,
            image=encode_png(decode_png(row.original) // 2 * 2),
            label=tiny.classifier().predict([decode_png(row.original)])[0],
            status="resisted",
        )
        for row in set_of(
            workspace.root / "relabelled", range(20, 44), tiny.image_set(workspace.root / "like", 24)
        )
    ]  # so that the baseline is not near chance, and has edits to lose
    write_set(workspace.set_folder("unseen"), "unseen", edits.manifest.settings, rows)
    models = [factory, "--baseline", tuned] if as_baseline else [tuned]
    scored = cli("eval", "--no-set-metrics", "--model", *models)
    if as_baseline:  # a gate drops no set
        assert scored.status == 2 and "Name each SET" in scored.err
        scored = cli("eval", "unseen", "--no-set-metrics", "--model", *models)
    assert scored.status == 0 and ("Leaving out edits" in scored.err) != as_baseline, scored.err
    assert {result.set.name for result in workspace.store.results()} == {"unseen"}


def test_bare_weights_do_not_get_other_preprocessing_than_a_tuned_folder(cli, factory, edits, tmp_path):
    options = ["--preprocess", "std=0.4", "--epochs", 1, "--out", tmp_path / "own"]
    assert cli("finetune", "--model", factory, "--images", edits.folder, *options).status == 0
    torch.save(tiny.network().state_dict(), tmp_path / "old.pt")
    unseen = set_of(tmp_path / "unseen", range(20, 28), edits)
    command = ["eval", unseen.folder, "--model", factory, "--checkpoint", tmp_path / "own"]
    command += ["--baseline", tmp_path / "old.pt", "--no-set-metrics"]
    refused = cli(*command)
    assert refused.status == 2 and "Give --baseline-preprocess" in refused.err
    for flags in (["--baseline-preprocess", "-"], ["--preprocess", "std=0.4"]):
        run = cli(*command, *flags)
        assert "--baseline-preprocess" not in run.err and "old.pt" in run.out + run.err


def test_a_second_round_inherits_the_record(tuned, edits, tmp_path):
    quick = {"recipe": "pgd", "params": {"steps": 1}, "distance": tiny.distance()}
    assert len(make_set(str(tuned), tiny.photo_folder(tmp_path / "seen", 2), **quick)) == 2
    more = set_of(tmp_path / "more", [0, 20], edits)
    second = finetune_model(tuned, more, out=tmp_path / "second", options=OPTIONS)
    assert len(second.trained_on) == 9
    assert load_classifier(tmp_path / "second").trained_on.has(tiny.photo(5))


def test_before_and_after_are_each_attacked_on_held_out_photos(
    cli, tuned, factory, edits, tmp_path, workspace, monkeypatch
):
    monkeypatch.setattr("apt_bench.white_box.load_distance", tiny.distance)
    command = ["eval", "--attack", "--recipe", "pgd", "--param", "steps=1", "--no-set-metrics", "--images"]
    refused = cli(*command, edits.folder, "--model", factory, "--baseline", tuned)
    assert refused.status == 2 and "8 of the attack's 8 photos" in refused.err
    assert not workspace.sets()
    for number in range(20, 28):
        folder = tmp_path / "held-out" / tiny.CLASSES[tiny.classifier().predict([tiny.photo(number)])[0]]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(tiny.photo(number)).save(folder / f"{number}.png")
    compared = cli(*command, tmp_path / "held-out", "--model", tuned, "--baseline", factory, "--json")
    [after] = json.loads(compared.out)
    assert compared.status == 0 and after["breaking_distance"] > 0 < after["baseline"]["breaking_distance"]
    results = workspace.store.results()
    assert len({result.set.digest for result in results}) == 2
    assert all((result.model,) == result.set.sources for result in results)


def resaved(pixels, side, quality):
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC).save(
        buffer, "JPEG", quality=quality
    )
    return read_photo(buffer.getvalue())


def test_resaved_copies_are_caught_and_other_photos_are_not():
    photos = [decode_png(row.original) for row in ImageSet.open(SAMPLE)]
    seen = SeenPhotos().including(map(fingerprint, photos[:10]))
    for side, quality in ((256, 50), (180, 85)):
        assert [seen.has(resaved(photo, side, quality)) for photo in photos] == [True] * 10 + [False] * 10


def test_photos_that_all_look_alike_match_only_exactly():
    scene = decode_png(next(iter(ImageSet.open(SAMPLE))).original)
    frames = [scene.copy() for _ in range(4)]
    for number, frame in enumerate(frames):
        frame[40 * number : 40 * number + 3, 100:103] = 0
    plain = [np.full((256, 256, 3), level, np.uint8) for level in (100, 101)]
    seen = SeenPhotos().including(map(fingerprint, [*frames[:3], plain[0]]))
    assert [seen.has(one) for one in (*frames, *plain)] == [True, True, True, False, True, False]


def part(pixels, left=0.0, top=0.0, width=1.0, height=1.0, side=256):
    box = [len(pixels) * edge for edge in (left, top, left + width, top + height)]
    return np.array(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC, box))


def centre(share):
    return lambda pixels: part(pixels, (1 - share) / 2, (1 - share) / 2, share, share)


def square_of_a_wide_photo(pixels):
    return part(pixels, left=0.125, width=0.75)


@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        (part, np.fliplr),
        (part, centre(0.95)),
        (part, centre(0.875)),
        (part, lambda pixels: np.fliplr(part(pixels, 0.1, 0.0, 0.9, 0.9))),
        (centre(0.875), part),
        (square_of_a_wide_photo, part),
        (part, square_of_a_wide_photo),
        (lambda pixels: part(pixels, side=32), part),
    ],
)
def test_mirrored_cropped_and_squashed_copies_are_caught(trained, scored):
    photos = [decode_png(row.original) for row in ImageSet.open(SAMPLE)]
    seen = SeenPhotos().including(fingerprint(trained(photo)) for photo in photos[:10])
    caught = [seen.has(scored(photo)) for photo in photos]
    # A crop can lose too much of a photo to be matched, and one catch refuses a whole set.
    assert sum(caught[:10]) >= 8 and not any(caught[10:])


def test_duplicates_in_training_do_not_hide_a_copy():
    photos = [decode_png(row.original) for row in ImageSet.open(SAMPLE)]
    copies = [copy for one in photos[:10] for copy in (one, resaved(one, 128, 90), resaved(one, 200, 60))]
    seen = SeenPhotos().including(map(fingerprint, copies))
    assert [seen.has(resaved(photo, 256, 75)) for photo in photos] == [True] * 10 + [False] * 10


def test_a_fingerprint_stays_as_stored_folders_hold_it():
    pixels = (np.arange(256 * 256 * 3).reshape(256, 256, 3) ** 2 // 4999 % 251).astype(np.uint8)
    assert (
        fingerprint(pixels).hex()
        == "19bb6954a7f7aa47a6a82daa24aa2fa92da92da92ca92ca92da92deb2ca92ca924a96cfb2deb2dad7d7d7d"
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("trained_elsewhere", [False, True])
def test_rounded_weights_are_known_and_the_base_model_is_not(
    tuned, factory, tmp_path, another_machine, dtype, trained_elsewhere
):
    if trained_elsewhere:
        another_machine()
        load_classifier(factory, ModelOptions(checkpoint=tuned))
    state = safetensors.torch.load_file(tuned / "model.safetensors")
    torch.save(
        {key: value.to(dtype) if value.ndim > 1 else value for key, value in state.items()},
        tmp_path / "half.pt",
    )
    assert len(load_classifier(factory, ModelOptions(checkpoint=tmp_path / "half.pt")).trained_on) == 8
    assert not load_classifier(factory).trained_on
