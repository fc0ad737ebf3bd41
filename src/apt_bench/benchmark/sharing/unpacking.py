"""From a published set to a checked set in the workspace."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from apt_bench.benchmark.imageset import ImageSet, write_set
from apt_bench.benchmark.manifest import MANIFEST_FILE
from apt_bench.benchmark.patches import apply_patch, decode_square
from apt_bench.benchmark.rows import IMAGE_COLUMNS, Row
from apt_bench.benchmark.sharing.originals import Original, OriginalStore, check_template
from apt_bench.benchmark.sharing.repository import PublishedSet
from apt_bench.benchmark.workspace import Workspace
from apt_bench.photos.pixels import decode_png, encode_png
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.records import explain

MIRROR_VARIABLE = "APT_BENCH_PHOTOS_URL"

OriginalPath = Callable[[str], Path]
"""From a pixel digest to the checked original's PNG."""


def install(
    sets: list[PublishedSet],
    workspace: Workspace,
    photos: str | Path | None = None,
    mirror: str | None = None,
    overwrite: bool = False,
) -> list[ImageSet]:
    """Puts the sets in the workspace, unless they are there already."""
    wanted = [each for each in sets if not is_in_place(each, workspace, overwrite)]
    if wanted:
        originals = [one for each in wanted if each.listing.form == "patches" for one in originals_of(each)]
        workspace.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=workspace.cache) as scratch:
            # Only fetched photos are worth keeping: the user's own are on the disk already.
            store = OriginalStore(workspace.cache / "originals" if photos is None else Path(scratch))
            if originals and photos is not None:
                store.copy_from(Path(photos).expanduser(), originals)
            elif originals:
                if mirror := mirror or os.environ.get(MIRROR_VARIABLE):
                    check_template(mirror)
                store.fetch(originals, mirror)
            for each in wanted:
                note(f"Unpacking and checking {each.name} ({each.manifest.n} photos)")
                unpack(each, workspace, store.path, overwrite)
    return [_with_flags(ImageSet.open(workspace.set_folder(each.name)), each) for each in sets]


def _with_flags(local: ImageSet, published: PublishedSet) -> ImageSet:
    """A publisher may flag more rows later, under the same digest."""
    flagged = published.manifest.flagged | local.manifest.flagged
    return local if flagged == local.manifest.flagged else local.flag(flagged)


def is_in_place(published: PublishedSet, workspace: Workspace, overwrite: bool) -> bool:
    """Whether the local copy can stay. Without `overwrite`, refuses a folder that holds anything else."""
    folder = workspace.set_folder(published.name)
    if overwrite or not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return False
    try:
        local = ImageSet.open(folder)
    except InputError:
        local = None
    if local is not None and local.manifest.identity == published.manifest.identity:
        try:
            workspace.verified(local)
        except InputError:
            return False
        return True
    held = "a different set" if (folder / MANIFEST_FILE).is_file() else "unfinished work"
    raise InputError(
        f"{folder} holds {held}, and {published.repository.name} has a set of the same name. "
        "Use another --workspace, or replace it with `apt-bench download --overwrite`."
    )


def originals_of(published: PublishedSet) -> list[Original]:
    size = {"size": published.manifest.settings.size}
    records = [record | size for record in published.records(["id", "original_digest", "original_url"])]
    try:
        return TypeAdapter(list[Original]).validate_python(records)
    except ValidationError as error:
        raise published.fault(explain(error)) from None


def unpack(published: PublishedSet, workspace: Workspace, original: OriginalPath, overwrite: bool) -> None:
    """The set appears whole, once its pixels have matched the published digest, or not at all."""
    manifest, folder = published.manifest, workspace.set_folder(published.name)
    # Beside the sets, so that a rename moves it, and one level down, so that it is not taken for one.
    scratch = workspace.set_folder(".incoming") / published.name
    scratch.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(scratch.with_name(f".{published.name}.lock")):
        if is_in_place(published, workspace, overwrite):
            return
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            (scratch / "new").mkdir(parents=True)
            for path in folder.glob("[!.]*"):  # the user's card and notes
                if path.is_file() and path.name != MANIFEST_FILE:
                    shutil.copy(path, scratch / "new")
            rows = _rows(published, original)
            built = write_set(
                scratch / "new",
                manifest.name,
                manifest.settings,
                rows,
                manifest.unreadable,
                manifest.versions,
                manifest.seconds_per_edit,
                manifest.flagged,
            )
            if (built.manifest.digest, len(built)) != (manifest.digest, manifest.n):
                raise published.fault("its pixels and labels do not match the digest in the manifest")
            # Asked again, because `generate` may have taken the name meanwhile.
            if not is_in_place(published, workspace, overwrite):
                if folder.exists():
                    folder.rename(scratch / "old")
                built.folder.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _rows(published: PublishedSet, original: OriginalPath) -> Iterator[Row]:
    manifest, adapter = published.manifest, TypeAdapter(Row)
    if sum(shard.rows for shard in manifest.shards) != manifest.n:
        raise published.fault(f"its shards do not add up to {manifest.n} rows")
    for record in published.records():
        try:
            if published.listing.form == "patches":
                images = _patched(record, original)
            else:
                images = _stored(record, manifest.settings.size)
            row = adapter.validate_python(record | images)
        except ValidationError as error:
            raise published.fault(explain(error)) from None
        except ValueError as error:
            raise published.fault(f"in row {record.get('id')!r}, {error}") from None
        except KeyError, TypeError:
            raise published.fault("its columns are not those of a set") from None
        if not 0 <= row.label < len(manifest.settings.classes):
            raise published.fault(f"row {row.id!r} has the label {row.label}, which is no class")
        yield row


def _stored(record: dict[str, Any], size: int) -> dict[str, Any]:
    images = {column: record[column]["bytes"] for column in IMAGE_COLUMNS}
    for png in images.values():
        decode_square(png, "PNG", size)
    return images


def _patched(record: dict[str, Any], original: OriginalPath) -> dict[str, Any]:
    png, lossy = original(record["original_digest"]).read_bytes(), bool(record.get("lossy"))
    image = apply_patch(decode_png(png), record["patch"], lossy)
    return {"original": png, "image": encode_png(image), "patch": record["patch"] if lossy else None}
