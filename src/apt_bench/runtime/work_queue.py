"""Pieces of work that any number of processes share, and that a later run resumes.

A process claims a piece by its file lock. The system drops a lock when its holder dies, so a killed worker
leaves nothing to clean up.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from apt_bench.runtime.files import write_atomically


class WorkQueue:
    """Each finished piece is a file named by its key. Leaving the `with` block gives up unfinished claims."""

    def __init__(self, pieces: Path, claims: Path, suffix: str) -> None:
        self._pieces, self._claims, self._suffix = pieces, claims, suffix
        self._held: dict[str, BaseFileLock] = {}
        self._abandoned: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for key in list(self._held):
            self._release(key)

    def path(self, key: str) -> Path:
        return self._pieces / f"{key}{self._suffix}"

    def has(self, key: str) -> bool:
        return self.path(key).is_file()

    def count(self) -> int:
        """Pieces saved so far, by all workers."""
        names = os.listdir(self._pieces) if self._pieces.is_dir() else []  # noqa: PTH208 (several times faster)
        return sum(name.endswith(self._suffix) for name in names)

    def rounds[Item](self, items: Iterable[Item], key: Callable[[Item], str]) -> Iterator[Iterator[Item]]:
        """Streams of claimed items. `save` or `abandon` each item of one stream before taking the next.

        The first stream has all that is free. Each later one is an item whose worker died before saving it.
        `items` is iterated a second time only if other workers held some.
        """
        busy: set[str] = set()

        def free() -> Iterator[Item]:
            for item in items:
                try:
                    if self._claim(key(item), wait=False):
                        yield item
                except Timeout:
                    busy.add(key(item))

        yield free()
        for item in items if busy else ():
            if key(item) in busy and self._claim(key(item), wait=True):
                yield iter([item])

    def save(self, key: str, content: bytes | memoryview) -> None:
        write_atomically(self.path(key), content)
        self._release(key)

    def abandon(self, key: str) -> None:
        """Leaves the piece to another worker, or to a later run."""
        self._abandoned.add(key)
        self._release(key)

    def _claim(self, key: str, wait: bool) -> bool:
        if key in self._held or key in self._abandoned or self.has(key):
            return False
        lock = FileLock(self._claims / f"{key}.lock", thread_local=False)
        lock.acquire(blocking=wait)
        self._held[key] = lock
        if self.has(key):
            self._release(key)
        return key in self._held

    def _release(self, key: str) -> None:
        if lock := self._held.pop(key, None):
            lock.release()
