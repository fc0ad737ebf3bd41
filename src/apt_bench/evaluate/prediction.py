"""One classifier's answers on one set, from the rows to the stored result.

The rows are cut into pieces that any number of processes share through the workspace's cache. One process
alone goes the same way, so an interrupted run resumes.
"""

import itertools
import os
import shutil
import tempfile
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from pydantic import TypeAdapter
from scipy.special import logit
from torch import Tensor

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.result import TOP, Answers, Result
from apt_bench.benchmark.rows import Row
from apt_bench.benchmark.selection import RowCursor, column_values, rows_at
from apt_bench.benchmark.severity import FULL, at_severity
from apt_bench.metrics.features import batch_size
from apt_bench.models.classifier import Classifier
from apt_bench.photos.classes import imagenet_classes
from apt_bench.photos.pixels import decode_png, photo_hash
from apt_bench.runtime.batching import Batcher
from apt_bench.runtime.console import note, progress_bar
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import text_digest, write_atomically
from apt_bench.runtime.read_ahead import read_ahead
from apt_bench.runtime.records import package_versions
from apt_bench.runtime.work_queue import WorkQueue

CLEAN = 0
"""The original, as a severity."""
PROBE_ROWS = 4
ROUNDING = {"fp32": 1e-3, "bf16": 5e-2}
"""How far the log-odds of the true class may move with the batch and the hardware."""
MOST_WAITING_ROWS = 256

Key = tuple[str, int]
"""The hash of an image's pixels, and the label whose probability is asked for."""


class Prediction(NamedTuple):
    """On one row. Each list has the original first, then the severities in rising order."""

    id: str
    label: int
    hashes: list[str]
    likeliest: list[list[int]]
    confidences: list[float]


_PIECE = TypeAdapter(list[Prediction])
_CALLS = itertools.count()


def shared_run_id() -> str | None:
    """New at each call, and the same for the workers that one `torchrun` started. None for a lone process."""
    # torchrun makes a new folder at each launch, and gives each worker ATTEMPT/RANK/error.json in it.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 1:
        return None
    return text_digest(str(Path(error_file).parents[1]), next(_CALLS))


def run_id() -> str:
    return shared_run_id() or uuid.uuid4().hex


class Predictor:
    """Remembers answers by content, so that no image is scored twice, whichever set or severity it is in."""

    def __init__(self, classifier: Classifier, severities: Sequence[int]) -> None:
        self.classifier, self.severities = classifier, tuple(severities)
        device = classifier.device
        self._batcher = Batcher(device, batch_size(device, classifier.identity.preprocessing.size))
        self._known: dict[Key, tuple[list[int], float]] = {}

    def learn_originals(self, result: Result) -> None:
        """Takes over answers that an earlier run or another worker gave."""
        if result.photo_hashes and result.clean_top5:
            keys = zip(result.photo_hashes, result.labels, strict=True)
            answers = zip(result.clean_top5, result.clean.confidences, strict=True)
            self._known = dict(zip(keys, answers, strict=True)) | self._known

    def predict(self, rows: Iterable[Row]) -> Iterator[Prediction]:
        """In order. A row is drawn only when decoding is about to reach it."""
        waiting: deque[tuple[str, list[Key]]] = deque()
        batch: dict[Key, Tensor] = {}
        depth = self._batcher.size // len(self.severities) + 1
        for row, (keys, images) in read_ahead(self._prepare, rows, depth, self.classifier.device):
            waiting.append((row.id, keys))
            batch |= {key: image for key, image in images.items() if key not in self._known}
            left_over = 0 if len(waiting) > MOST_WAITING_ROWS else len(batch) % self._batcher.size
            self._score(batch, len(batch) - left_over)
            while waiting and batch.keys().isdisjoint(waiting[0][1]):
                yield self._recall(*waiting.popleft())
        self._score(batch, len(batch))
        yield from itertools.starmap(self._recall, waiting)

    def _prepare(self, row: Row) -> tuple[list[Key], dict[Key, Tensor]]:
        original, edit = decode_png(row.original), decode_png(row.image)
        images = [original, *(edit if k == FULL else at_severity(original, edit, k) for k in self.severities)]
        keys = [(photo_hash(image), row.label) for image in images]
        new = {key: image for key, image in zip(keys, images, strict=True) if key not in self._known}
        return keys, {key: self.classifier.prepare(image) for key, image in new.items()}

    def _score(self, batch: dict[Key, Tensor], count: int) -> None:
        """Moves the first `count` of the batch to what is known."""

        def answers(keys: Sequence[Key]) -> list[tuple[list[int], float]]:
            logits = self.classifier.score(torch.stack([batch[key] for key in keys]))
            confidences = logits.double().softmax(1)[range(len(keys)), [label for _, label in keys]]
            # Stable, so that of equal logits the first wins, as in `argmax`.
            likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :TOP]
            return list(zip(likeliest.tolist(), confidences.tolist(), strict=True))

        keys = list(batch)[:count]
        for key, answer in zip(keys, self._batcher.map(answers, keys), strict=True):
            self._known[key] = answer
            del batch[key]

    def _recall(self, row_id: str, keys: list[Key]) -> Prediction:
        likeliest, confidences = zip(*(self._known[key] for key in keys), strict=True)
        return Prediction(row_id, keys[0][1], [key[0] for key in keys], list(likeliest), list(confidences))


class Job:
    """One predictor on one set, whose result belongs at `path`."""

    def __init__(self, predictor: Predictor, image_set: ImageSet, path: Path) -> None:
        self.predictor, self.image_set, self.path = predictor, image_set, path
        self.classifier = predictor.classifier
        n = len(image_set)
        # Small enough that a small set spreads, and independent of the workers so that any number resume.
        step = min(64, max(8, n // 8))
        self._spans = [range(start, min(start + step, n)) for start in range(0, n, step)]
        self._probed = sorted(set(np.linspace(0, n - 1, PROBE_ROWS).round().astype(int).tolist()))

    def reused(self) -> Result | None:
        """The stored result, if it has every severity and a few rows score the same again.

        That catches a library whose behaviour has changed. It cannot vouch for a user's own code.
        """
        stored = self._stored()
        if not (stored and stored.clean_top5 and all(map(stored.at, self.predictor.severities))):
            return None
        if not self._agrees(stored, self._probed, self._probe()):
            return None
        result = stored.model_copy(update=self._description())
        if result.to_bytes() != stored.to_bytes():  # such as the same rows under another name
            result.save(self.path)
        return self._as_asked(result)

    def run(self, cache: Path, fresh: bool) -> Result:
        """A `fresh` run takes nothing from an earlier one, not even the pieces of an interrupted one."""
        run = shared_run_id() if fresh else ""
        if run is None:
            with tempfile.TemporaryDirectory() as folder:
                result = self._run(Path(folder, "pieces"), Path(folder, "locks"))
        else:
            # Pieces are shared only between processes whose models answer alike.
            probe = [] if fresh else [_log_odds(row.confidences).round(2).tolist() for row in self._probe()]
            job = self.image_set.manifest.digest, self.path.name, self.predictor.severities
            key = text_digest(*job, run, probe)[:32]
            result = self._run(cache / "pieces" / key, cache / "locks" / key)
        return self._as_asked(result).model_copy(update={"breaking": None})

    def _run(self, pieces: Path, locks: Path) -> Result:
        receipt = locks / "joined"
        with WorkQueue(pieces, locks, ".json") as queue, progress_bar() as progress:
            task = progress.add_task(
                self.classifier.name, total=len(self.image_set), detail=self.image_set.name
            )
            while True:
                with FileLock(locks / "join.lock"):
                    result = self._joined(receipt)
                    if result is None and all(queue.has(_name(span)) for span in self._spans):
                        result = self._join(queue)
                        write_atomically(receipt, result.checksum.encode())
                        shutil.rmtree(pieces, ignore_errors=True)
                if result:
                    progress.update(task, completed=len(self.image_set))
                    return result
                with queue:
                    for claimed in queue.rounds(self._spans, _name):
                        # Joining removes the pieces, which then look as if they were still to do.
                        for span in self._save(
                            queue, itertools.takewhile(lambda _: not receipt.exists(), claimed)
                        ):
                            progress.update(task, completed=span.stop)

    def _save(self, queue: WorkQueue, spans: Iterable[range]) -> Iterator[range]:
        """Scores the spans as one stream, so that decoding runs ahead across them. Yields each when saved."""
        cursor = RowCursor(self.image_set)
        drawn: deque[range] = deque()

        def rows() -> Iterator[Row]:
            for span in spans:
                drawn.append(span)
                yield from (cursor[index] for index in span)

        piece: list[Prediction] = []
        for prediction in self.predictor.predict(rows()):
            piece.append(prediction)
            if len(piece) == len(drawn[0]):
                queue.save(_name(drawn[0]), _PIECE.dump_json(piece))
                piece = []
                yield drawn.popleft()

    def _joined(self, receipt: Path) -> Result | None:
        """The result that another worker has made of the pieces."""
        if receipt.exists() and (stored := self._stored()) and receipt.read_text() == stored.checksum:
            return stored.model_copy(update=self._description())
        receipt.unlink(missing_ok=True)
        return None

    def _join(self, queue: WorkQueue) -> Result:
        pieces = (_PIECE.validate_json(queue.path(_name(span)).read_bytes()) for span in self._spans)
        rows = [row for piece in pieces for row in piece]
        answers = {
            severity: Answers(
                predictions=[row.likeliest[column][0] for row in rows],
                confidences=[row.confidences[column] for row in rows],
            )
            for column, severity in enumerate((CLEAN, *self.predictor.severities))
        }
        classes = self.image_set.classes
        result = Result(
            **self._description(),
            precision=self.classifier.precision,
            versions=package_versions(),
            ids=[row.id for row in rows],
            labels=[row.label for row in rows],
            clean=answers.pop(CLEAN),
            edited=answers.pop(FULL),
            weaker=answers,
            clean_top5=[row.likeliest[0] for row in rows],
            photo_hashes=[row.hashes[0] for row in rows],
            unedited=[index for index, row in enumerate(rows) if row.hashes[-1] == row.hashes[0]],
            class_names=None if classes == imagenet_classes() else classes,
        )
        stored = self._stored()
        if stored and self._agrees(stored, range(len(rows)), rows):
            # A run at one severity must not cost the stored result its others, or its breaking distances.
            kept = {"weaker": stored.weaker | result.weaker, "breaking": stored.breaking}
            result = result.model_copy(update=kept)
        elif self.path.exists():
            note(
                f"Replacing {self.path}: it does not hold the answers that {result.model.name} gives now. "
                "To keep the results of two models with the same weights, give them different names."
            )
        result.save(self.path)
        return result

    def _description(self) -> dict[str, Any]:
        manifest, classifier = self.image_set.manifest, self.classifier
        return {
            "model": classifier.identity,
            "spec": classifier.spec,
            "set": manifest.info,
            "statuses": "".join(row["status"][0] for row in column_values(self.image_set, "status")),
            "unreadable": len(manifest.unreadable),
        }

    def _as_asked(self, result: Result) -> Result:
        weaker = {k: answers for k, answers in result.weaker.items() if k in self.predictor.severities}
        return result.model_copy(update={"weaker": weaker})

    def _stored(self) -> Result | None:
        try:
            stored = Result.load_unedited(self.path)
        except FileNotFoundError, InputError:
            return None
        info = self.image_set.manifest.info
        wanted = self.classifier.identity, self.classifier.precision, info.digest, info.n
        fits = (stored.model, stored.precision, stored.set.digest, stored.set.n) == wanted
        return stored if fits else None

    def _probe(self) -> list[Prediction]:
        return list(self.predictor.predict(rows_at(self.image_set, self._probed)))

    def _agrees(self, stored: Result, positions: Sequence[int], rows: Sequence[Prediction]) -> bool:
        """Whether one model could have given both these rows and the stored ones at `positions`."""
        if [(stored.ids[i], stored.labels[i]) for i in positions] != [(row.id, row.label) for row in rows]:
            return False
        for column, answers in ((0, stored.clean), (-1, stored.edited)):
            if [answers.predictions[i] for i in positions] != [row.likeliest[column][0] for row in rows]:
                return False
            before = _log_odds([answers.confidences[i] for i in positions])
            if (
                np.abs(before - _log_odds([row.confidences[column] for row in rows])).max()
                > ROUNDING[stored.precision]
            ):
                return False
        return True


def _name(span: range) -> str:
    return f"{span.start}-{span.stop}"


def _log_odds(confidences: Sequence[float]) -> np.ndarray:
    """Unlike probabilities, these still differ when two models are both very sure."""
    return np.asarray(logit(np.clip(confidences, 1e-30, 1 - 1e-12)))
