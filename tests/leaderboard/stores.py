"""Results with chosen answers, and ways to read the tables back."""

import csv
import io
from dataclasses import replace

import numpy as np
import tiny

from apt_bench.benchmark.imageset import write_set
from apt_bench.benchmark.manifest import SetInfo, Settings
from apt_bench.benchmark.result import Answers, Result
from apt_bench.benchmark.rows import Row
from apt_bench.models.identity import ModelIdentity
from apt_bench.photos.classes import imagenet_classes
from apt_bench.photos.pixels import encode_png
from apt_bench.runtime.files import seed_for, text_digest

COLUMNS = {"ids": "id", "labels": "label", "photo_hashes": "photo_hash"}


def model(name, weights=None, **preprocessing):
    steps = tiny.PREPROCESSING.model_copy(update=preprocessing)
    return ModelIdentity(name=name, weights=text_digest(weights or name), preprocessing=steps)


def set_info(name="edits", n=40, source="source", classes="five", digest=None, **fields):
    """`source` is a name, or a list of names and models."""
    sources = [source] if isinstance(source, str) else source
    return SetInfo(
        name=name,
        digest=text_digest(digest or name),
        n=n,
        classes=text_digest(*imagenet_classes()) if classes == "imagenet" else text_digest(classes),
        recipe_name="apt",
        sources=[model(each) if isinstance(each, str) else each for each in sources],
        **fields,
    )


def first(count, n=40):
    return np.arange(n) < count


def result(who, info, right, clean=None, precision="fp32", ids=None, labels=None, weaker=(), **fields):
    """`right` and `clean` say which photos the model gets right, or how many of the first.

    `weaker` says the same for severities 1 to 4. Unless `photo_hashes` is given, an id names its photo.
    """
    labels = np.arange(info.n) % 5 if labels is None else np.array(labels)
    ids = ids or [f"photo-{index}" for index in range(info.n)]

    def answers(hits):
        hits = first(hits, info.n) if isinstance(hits, int) else np.array(hits, bool)
        predictions = np.where(hits, labels, (labels + 1) % 5)
        return Answers(predictions=predictions.tolist(), confidences=np.where(hits, 0.9, 0.1).tolist())

    return Result(
        model=model(who) if isinstance(who, str) else who,
        set=info,
        precision=precision,
        versions={},
        ids=ids,
        labels=labels.tolist(),
        clean=answers(info.n if clean is None else clean),
        edited=answers(right),
        weaker=dict(enumerate(map(answers, weaker), 1)),
        **{"photo_hashes": ids} | fields,
    )


def save(store, record):
    path = store.result_path(record.set, record.model, record.precision)
    record.save(path)
    return path


def put(store, *args, **kwargs):
    return save(store, result(*args, **kwargs))


def result_on(who, image_set, right, clean=None, **fields):
    rows = list(image_set)
    columns = {name: [getattr(row, key) for row in rows] for name, key in COLUMNS.items()}
    return result(who, image_set.manifest.info, right, clean, **columns | fields)


def put_on(store, *args, **kwargs):
    return save(store, result_on(*args, **kwargs))


def small_set(folder, n=40, sources=("source",), change=lambda index: {}, seconds=None, **settings):
    """Of 8 px photos in five classes, which are the same in every set. The edits differ by folder."""
    rows = []
    for index in range(n):
        original = np.random.default_rng(index).integers(0, 256, (8, 8, 3), np.uint8)
        edit = np.random.default_rng([index, seed_for(folder.name)]).integers(0, 256, (8, 8, 3), np.uint8)
        fields = {"id": f"photo-{index}", "label": index % 5, "status": "fooled", "distance": 0.1}
        fields |= {"original": encode_png(original), "image": encode_png(edit), "local_distance": 0.2}
        fields |= {"fooled_sources": (True,) * len(sources)} if len(sources) > 1 else {}
        rows.append(Row(fooled_after_jpeg=True, fooled_after_blur=True, **fields | change(index)))
    usual = {
        "recipe_name": "apt",
        "recipe": {},
        "seed": 0,
        "networks": {},
        "classes": tiny.CLASSES,
        "size": 8,
    }
    sources = [model(each) if isinstance(each, str) else each for each in sources]
    return write_set(
        folder, folder.name, Settings(sources=sources, **usual | settings), rows, seconds_per_edit=seconds
    )


def rewritten(image_set, change=lambda index, row: {}, **settings):
    """The set again, with `change(index, row)` applied to each row's fields."""
    rows = [replace(row, **change(index, row)) for index, row in enumerate(image_set)]
    return write_set(
        image_set.folder, image_set.name, image_set.manifest.settings.model_copy(update=settings), rows
    )


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def recropped(source):
    """A result of `v1` as an export with another crop gives it: a fifth of its answers become right."""
    rng = np.random.default_rng(0)

    def moved(answers, others):
        ranks = np.argsort(np.argsort(answers.confidences)) + rng.normal(0, 22, source.set.n)
        confidences = np.sort(answers.confidences)[np.argsort(np.argsort(ranks))]
        assert 0.8 < np.corrcoef(ranks, np.argsort(np.argsort(answers.confidences)))[0, 1] < 0.93
        predictions = np.where(np.arange(source.set.n) % 5, answers.predictions, others)
        return Answers(predictions=predictions.tolist(), confidences=confidences.tolist())

    sides = {"clean": moved(source.clean, source.labels), "edited": moved(source.edited, source.labels)}
    return source.model_copy(update={"model": model("export"), **sides})
