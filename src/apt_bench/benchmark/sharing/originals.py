"""Finding the photos that patches apply to, in the user's folder or on the web."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote, urlsplit

from apt_bench.benchmark.patches import decode_square
from apt_bench.photos.folders import list_files
from apt_bench.photos.pixels import Pixels, encode_png, pixel_digest
from apt_bench.photos.reading import UnreadablePhoto, read_photo
from apt_bench.runtime.console import progress_bar
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.files import write_atomically
from apt_bench.runtime.markup import terminal_text
from apt_bench.runtime.records import Digest

PLACEHOLDER = "{id}"
MAX_PHOTO_BYTES = 64 * 2**20
THREADS = 8
WRONG_PIXELS = "Not the photo that was edited (its pixels differ)"


def is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)


def check_template(template: str) -> None:
    if not is_web_address(template) or PLACEHOLDER not in template:
        raise InputError(
            f"The photos' address must start with http:// or https:// and hold {PLACEHOLDER}, "
            f"as in 'https://example.org/photos/{PLACEHOLDER}.png'."
        )


def photo_url(template: str, photo_id: str) -> str:
    return template.replace(PLACEHOLDER, quote(photo_id))


@dataclass(frozen=True)
class Original:
    """A photo that a patch needs."""

    id: str
    original_digest: Digest
    original_url: str | None
    size: int


class Unavailable(Exception):
    """Why one photo cannot be had. Photos with the same reason are listed together."""


class Unreachable(Unavailable):
    """The network is at fault."""


@dataclass(frozen=True)
class OriginalStore:
    """Checked originals, named by their pixel digest, so that all sets share one copy."""

    folder: Path

    def path(self, digest: str) -> Path:
        return self.folder / f"{digest}.png"

    def has(self, original: Original) -> bool:
        digest = original.original_digest
        try:
            return pixel_digest(decode_square(self.path(digest).read_bytes(), "PNG", original.size)) == digest
        except FileNotFoundError, ValueError:
            return False

    def copy_from(self, folder: Path, originals: Iterable[Original]) -> None:
        files = list_files(folder)
        by_stem = defaultdict(list)
        for photo_id, path in files.items():
            by_stem[PurePosixPath(photo_id).name].append(path)

        def read(original: Original) -> Pixels:
            # A copy may be laid out differently: ImageNet's `val` comes both flat and in class folders.
            namesakes = by_stem.get(PurePosixPath(original.id).name, [])
            fault = Unavailable("Missing")
            for path in sorted(namesakes, key=lambda path: path != files.get(original.id)):
                try:
                    return _checked(path, original)
                except Unavailable as error:
                    fault = error
            raise fault

        remedy = f"Put the unchanged files in {folder}, each named by its id, and run the same command again."
        self._gather(originals, read, remedy)

    def fetch(self, originals: Iterable[Original], mirror: str | None) -> None:
        """From each original's own address, or from the template `mirror`."""
        from apt_bench.runtime.downloads import BadAddress, NetworkFailure, download  # slow to import

        # Once a host has outlasted the retries, its other photos fail at once.
        down: dict[str, Unreachable] = {}

        def get(original: Original) -> Pixels:
            address = photo_url(mirror, original.id) if mirror else original.original_url
            if address is None:
                raise Unavailable("No address was published")
            if not is_web_address(address):
                raise Unavailable("The address is not a valid http or https one")
            host, content = urlsplit(address).netloc, io.BytesIO()
            if host in down:
                raise down[host]
            try:
                download(address, content, max_bytes=MAX_PHOTO_BYTES)
            except BadAddress as error:
                raise Unavailable(error.reason[0].upper() + error.reason[1:]) from None
            except NetworkFailure as error:
                fault = Unreachable(f"Could not be fetched ({error.reason})")
                if error.host_is_down:
                    down[host] = fault
                raise fault from None
            return _checked(content.getvalue(), original)

        remedy = (
            "Run the same command again, or give `apt-bench download` your own copy with --photos DIR "
            "or a mirror with --photos-url TEMPLATE."
        )
        self._gather(originals, get, remedy)

    def _gather(
        self, originals: Iterable[Original], obtain: Callable[[Original], Pixels], remedy: str
    ) -> None:
        """Stores all that it can get, then names all that it cannot."""
        by_digest: dict[str, list[Original]] = defaultdict(list)
        for original in dict.fromkeys(originals):
            by_digest[original.original_digest].append(original)

        def store(digest: str) -> dict[str, Unavailable]:
            faults: dict[str, Unavailable] = {}
            if not self.has(by_digest[digest][0]):
                for original in by_digest[digest]:
                    try:
                        write_atomically(self.path(digest), encode_png(obtain(original)))
                        return {}
                    except Unavailable as error:
                        faults[original.id] = error
            return faults

        faults: list[tuple[str, Unavailable]] = []
        pool = ThreadPoolExecutor(THREADS)
        try:
            with progress_bar() as bar:
                task = bar.add_task("Originals", total=len(by_digest), detail="")
                for found in pool.map(store, by_digest):
                    faults += found.items()
                    bar.advance(task)
        finally:
            pool.shutdown(cancel_futures=True)
        if faults:
            raise _failure(faults, len(by_digest), remedy)


def _checked(file: Path | bytes, original: Original) -> Pixels:
    for as_format_1 in (False, True):
        try:
            pixels = read_photo(file, original.size, as_format_1)
        except UnreadablePhoto:
            raise Unavailable("Not a readable photo") from None
        if pixel_digest(pixels) == original.original_digest:
            return pixels
    raise Unavailable(WRONG_PIXELS)


def _failure(faults: list[tuple[str, Unavailable]], total: int, remedy: str) -> Exception:
    ids_by_reason = defaultdict(list)
    for photo_id, fault in faults:
        ids_by_reason[str(fault)].append(photo_id)
    lines = [terminal_text(f"  {reason}: {', '.join(ids)}") for reason, ids in ids_by_reason.items()]
    kind = EnvironmentFailure if any(isinstance(fault, Unreachable) for _, fault in faults) else InputError
    heading = f"The patches need {total} original photos, and {len(faults)} cannot be used."
    return kind("\n".join([heading, *lines, remedy]))
