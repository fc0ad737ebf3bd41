import os
from dataclasses import replace

import numpy as np
import pytest
import timm
import tiny
import torch
import torch_fidelity
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from sharing.loopback import Reply
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric

from apt_bench.benchmark.imageset import write_set
from apt_bench.benchmark.result import SetReport
from apt_bench.benchmark.severity import severity_images
from apt_bench.benchmark.sharing.publishing import publish
from apt_bench.benchmark.store import ResultStore
from apt_bench.evaluate.report import SetMeasurer, measure_set
from apt_bench.metrics.clip import clip_figures
from apt_bench.metrics.fid import TIMM_INCEPTION, WEIGHTS_FILE, Inception, Moments
from apt_bench.models.clip import Clip, name_embeddings, prompt_names
from apt_bench.models.torch_files import load_plain
from apt_bench.photos.classes import imagenet_classes
from apt_bench.photos.pixels import decode_png, encode_png
from apt_bench.runtime.downloads import model_file
from apt_bench.runtime.errors import InputError


@pytest.fixture
def clip(monkeypatch, tmp_path):
    import open_clip

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = open_clip.CLIP(
            16,
            {"image_size": 32, "patch_size": 16, "width": 16, "head_width": 8, "layers": 1},
            {"width": 16, "heads": 2, "layers": 1},
        )
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    return Clip(model, open_clip.tokenize, "tiny-clip", tiny.PREPROCESSING)


@pytest.fixture
def few(small, tmp_path, monkeypatch):
    """Four rows that get an FID. Here and in torch-fidelity, it is on Inception's first block for speed."""
    monkeypatch.setattr("apt_bench.evaluate.report.MIN_FID_PAIRS", 4)
    monkeypatch.setattr(
        torch_fidelity.FeatureExtractorInceptionV3, "get_default_feature_layer_for_metric", lambda _: "64"
    )
    return write_set(tmp_path / "few", "few", small.manifest.settings, list(small)[:4])


def test_figures_from_rows_leave_out_skipped_ones(small, tmp_path, workspace):
    black, grey = (encode_png(np.full((256, 256, 3), value, np.uint8)) for value in (0, 51))
    row = replace(next(iter(small)), original=grey, image=black, fooled_after_blur=False)
    rows = [
        replace(row, id="a", status="fooled", distance=0.2, local_distance=0.5, fooled_after_jpeg=True),
        replace(row, id="b", status="fooled", distance=0.1, local_distance=0.3, fooled_after_jpeg=False),
        replace(row, id="c", status="resisted", distance=0.06, local_distance=0.1, fooled_after_jpeg=False),
        replace(row, id="d", status="skipped", image=grey, distance=0, fooled_after_jpeg=False),
    ]
    report = measure_set(write_set(tmp_path / "set", "set", small.manifest.settings, rows))
    assert (report.edited, report.max_distance, report.max_local_distance) == (3, 0.2, 0.5)
    assert (report.lpips, report.local_distance) == pytest.approx((0.12 - 0.2**2, 0.3))
    rates = (report.success_rate, report.success_after_jpeg, report.success_after_blur)
    assert rates == pytest.approx((2 / 3, 1 / 3, 0))
    assert workspace.store.reports() == [report]


def test_every_blank_figure_has_a_reason(small, tmp_path, clip, monkeypatch):
    monkeypatch.setattr("apt_bench.evaluate.report.load_clip", lambda: clip)
    skipped = [row for row in small if row.status == "skipped"][:1]
    report = measure_set(write_set(tmp_path / "set", "set", small.manifest.settings, skipped))
    assert set(report.blank) == {name for name, value in report if value is None}
    assert {"lpips", "clip_similarity", "clip_top5", "fid"} < set(report.blank)
    assert "100 pairs, and the set has 1" in report.blank["fid"]


def test_clip_is_filled_in_later_and_then_not_loaded_again(small, clip, monkeypatch):
    blank = measure_set(small)
    assert blank.clip_similarity is None and blank.blank["clip_similarity"] == "Could not download CLIP."
    loads = []
    monkeypatch.setattr("apt_bench.evaluate.report.load_clip", lambda: loads.append(1) or clip)
    report = measure_set(small)
    assert measure_set(small) == report and len(loads) == 1
    assert "clip_similarity" not in report.blank and report.networks == {"clip": "tiny-clip"}

    clean, edited = (
        clip.embed_images([decode_png(getattr(r, c)) for r in small]) for c in ("original", "image")
    )
    edits = [row.status != "skipped" for row in small]
    assert report.clip_similarity == pytest.approx((clean * edited).sum(1)[edits].mean().item(), abs=1e-5)
    prompts, labels = (
        name_embeddings(clip, prompt_names(tiny.CLASSES)),
        np.array([row.label for row in small]),
    )
    for figure, features in ((report.clip_top1, edited), (report.clip_top1_clean, clean)):
        assert figure == ((features @ prompts.T).argmax(1).numpy() == labels).mean()

    mirrored = [(2 * decode_png(r.original).astype(int) - decode_png(r.image)).clip(0, 255) for r in small]
    for images, similarity, top1 in (
        (
            [image for image, _ in severity_images(small, 2)],
            report.clip_similarity_by_severity[1],
            report.clip_top1_by_severity[1],
        ),
        (np.uint8(mirrored), report.clip_similarity_reversed, report.clip_top1_reversed),
    ):
        features = clip.embed_images(images)
        assert similarity == pytest.approx((clean * features).sum(1)[edits].mean().item(), abs=1e-5)
        assert top1 == ((features @ prompts.T).argmax(1).numpy() == labels).mean()


def test_a_crash_in_a_metric_leaves_it_blank(small, monkeypatch):
    monkeypatch.setattr("apt_bench.evaluate.report.load_clip", lambda: 1 / 0)
    assert measure_set(small).blank["clip_top1"].startswith("ZeroDivisionError")


def test_a_blanks_reason_names_no_folder(small, tmp_path, monkeypatch):
    monkeypatch.setattr("apt_bench.evaluate.report.load_clip", (tmp_path / "clip.bin").read_bytes)
    assert measure_set(small).blank["clip_top1"].endswith(" 'clip.bin'")


def test_classes_with_one_prompt_count_as_one(small, tmp_path, clip, monkeypatch):
    row = next(iter(small))
    seen = clip.embed_images([decode_png(row.original)])[0]
    closeness = {"missile": 1.0, "sunglasses": 0.9, "tench": 0.8, "goldfish": 0.7, "hen": 0.6, "ostrich": 0.5}
    monkeypatch.setattr(
        "apt_bench.metrics.clip.name_embeddings",
        lambda _, names: torch.stack([seen * closeness.get(name, 0) for name in names]),
    )
    settings = small.manifest.settings.model_copy(update={"classes": imagenet_classes()})
    rows = [replace(row, id=str(label), label=label) for label in (657, 744, 837, 8, 9)]
    values, _ = clip_figures(clip, write_set(tmp_path / "set", "set", settings, rows))
    assert (values["clip_top1_clean"], values["clip_top5_clean"]) == (2 / 5, 4 / 5)


def test_fid_equals_torch_fidelitys(few, inception_file):
    class Column(torch.utils.data.Dataset):
        def __init__(self, name):
            self.images = [torch.from_numpy(decode_png(getattr(row, name))).permute(2, 0, 1) for row in few]

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            return self.images[index]

    expected = torch_fidelity.calculate_metrics(
        input1=Column("original"),
        input2=Column("image"),
        fid=True,
        feature_extractor_weights_path=inception_file,
        cuda=False,
        save_cpu_ram=True,
        verbose=False,
    )[torch_fidelity.KEY_METRIC_FID]
    report = measure_set(few, fid_weights=inception_file)
    assert expected > 0.01 and report.fid == pytest.approx(expected, rel=1e-4)
    assert "inception-v3-compat" in report.networks["fid"] and "299 px" in report.networks["fid"]


@given(st.integers(2, 20), st.integers(1, 7), st.sampled_from([0, 1e6]))
def test_streamed_statistics_equal_torch_fidelitys_at_any_batch_size(count, size, offset):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(count)).double() + offset
    moments = Moments()
    for batch in features.split(size):
        moments.add(batch)
    for name, expected in fid_features_to_statistics(features).items():
        np.testing.assert_allclose(moments.statistics()[name], expected, atol=1e-8)


def test_a_small_set_has_no_fid_and_tries_no_download(small, inception_server):
    assert measure_set(small).blank["fid"] == "FID needs at least 100 pairs, and the set has 24."
    assert not inception_server.requests


def test_a_blank_fid_is_filled_in_once_the_file_downloads(few, inception_server, inception_file, tmp_path):
    cached = tmp_path / "torch" / "hub" / "checkpoints" / WEIGHTS_FILE
    for inception_server.reply in (Reply(404), Reply(body=b"<html>Log in</html>")):
        assert "--fid-weights" in measure_set(few).blank["fid"] and not cached.exists()
    inception_server.reply = Reply(body=inception_file.read_bytes())
    report = measure_set(few)
    assert report.fid > 0 and "fid" not in report.blank and cached.is_file()
    assert measure_set(few) == report and len(inception_server.requests) == 3

    weights = load_plain(cached)
    weights["Conv2d_1a_3x3.conv.weight"] *= 2
    torch.save(weights, cached)
    assert measure_set(few, fid_weights=cached).fid == pytest.approx(4 * report.fid, rel=1e-3)


def test_eval_does_not_wait_for_the_standard_file_on_every_run(
    cli, factory, few, inception_server, workspace
):
    for _ in range(2):
        assert "--fid-weights" in cli("eval", "--model", factory(), few.folder).out
    assert len(inception_server.requests) == 1
    os.utime(workspace.store.report_path(few.manifest.info), (0, 0))
    for _ in range(2):
        cli("eval", "--model", factory(), few.folder)
    assert len(inception_server.requests) == 2


class Colours(torch.nn.Module):
    def forward(self, images):
        return (images[:, :, 32::64, 32::64].flatten(1) / 255,)


def test_fid_and_kid_with_timms_inception_stand_beside_their_floors(small, monkeypatch):
    monkeypatch.setattr("apt_bench.evaluate.report.MIN_FID_PAIRS", 4)
    monkeypatch.setattr(Inception, "from_timm", lambda: Inception(Colours(), "colours"))
    report = measure_set(small)
    assert report.fid is None and report.networks == {"fid_timm": "colours"}
    rows = sorted(small, key=lambda row: row.photo_hash)

    def features(column, half):
        images = np.stack([decode_png(getattr(row, column)) for row in rows[12 * half :][:12]])
        return Colours()(torch.from_numpy(images).permute(0, 3, 1, 2))[0].double()

    def fid(*sides):
        [value] = fid_statistics_to_metric(*map(fid_features_to_statistics, sides), False).values()
        return value

    def kid(*sides):
        return kid_features_to_metric(*sides, kid_subset_size=6, verbose=False)[
            torch_fidelity.KEY_METRIC_KID_MEAN
        ]

    for metric, found in (
        (fid, (report.fid_timm, report.fid_timm_floor)),
        (kid, (report.kid_timm, report.kid_timm_floor)),
    ):
        edits = np.mean([metric(features("image", half), features("original", 1 - half)) for half in (0, 1)])
        assert found == pytest.approx(
            (edits, metric(features("original", 0), features("original", 1))), rel=1e-5
        )


@pytest.mark.real
def test_timms_inception_gives_timms_features(monkeypatch):
    monkeypatch.setattr("apt_bench.metrics.fid.model_file", model_file)
    pixels = np.array(Image.fromarray(tiny.photo(0)).resize((299, 299)))
    model = timm.create_model("inception_v3.tv_in1k", num_classes=0).eval()
    model.load_state_dict(load_file(model_file(TIMM_INCEPTION, "model.safetensors")), strict=False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1})
    found = Inception.from_timm().embed(torch.from_numpy(pixels)[None])
    assert torch.allclose(found, model(transform(Image.fromarray(pixels))[None]), atol=1e-4)


def test_a_released_set_takes_its_figures_from_the_release(small, tmp_path, monkeypatch, workspace):
    info = small.manifest.info
    committed = ResultStore(tmp_path / "committed")
    SetReport(set=info, edited=18, clip_similarity=0.123, networks={"clip": "theirs"}).save(
        committed.report_path(info)
    )
    monkeypatch.setattr("apt_bench.evaluate.report.COMMITTED", committed)
    measurer = SetMeasurer(workspace.store, workspace.cache)
    assert measurer.measure(small).clip_similarity is None  # it is in no release yet
    publish(small, dry_run=tmp_path / "releases" / "v0")
    monkeypatch.setattr("apt_bench.benchmark.sharing.releases.RELEASES", tmp_path / "releases")
    report = measurer.measure(small)
    assert (report.clip_similarity, report.blank) == (0.123, {}) and workspace.store.reports() == [report]


def test_fid_weights_are_never_unpickled_freely(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in ({"fc.weight": Trap()}, {"fc.weight": torch.ones(1000, 2048)}):
        torch.save(content, tmp_path / "weights.pth")
        with pytest.raises(InputError, match="does not hold the weights"):
            Inception.from_file(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


def test_equal_rows_for_another_source_have_their_own_success_rates(small, tmp_path, clip, monkeypatch):
    def made_for(seed, fooled):
        settings = small.manifest.settings.model_copy(update={"sources": (tiny.classifier(seed).identity,)})
        outcome = dict.fromkeys(("fooled_after_jpeg", "fooled_after_blur"), fooled)
        rows = [replace(r, status="fooled" if fooled else "resisted", **outcome) for r in list(small)[:3]]
        return write_set(tmp_path / f"for-{seed}", f"for-{seed}", settings, rows)

    weak, strong = made_for(0, True), made_for(1, False)
    assert weak.manifest.digest == strong.manifest.digest
    with monkeypatch.context() as patch:
        patch.setattr("apt_bench.evaluate.report.load_clip", lambda: clip)
        first = measure_set(weak)
    publish(strong, dry_run=tmp_path / "out")
    assert "100.0%" not in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    second = measure_set(strong)
    for report, rate in ((first, 1), (second, 0)):
        assert (report.success_rate, report.success_after_jpeg, report.success_after_blur) == (rate,) * 3
    assert second.clip_similarity == first.clip_similarity is not None
