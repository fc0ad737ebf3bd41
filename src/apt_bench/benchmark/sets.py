"""What a set's name stands for. Every command that takes a set asks here.

| Name | Stands for |
|---|---|
| `./x`, `/x`, `~/x`, `x/`, or a `Path` | That folder: a set, or the sets that `publish --dry-run` wrote |
| `x` | The workspace's set or the folder of that name, else `sample`, a release, or a release's set |
| `OWNER/NAME[@REVISION]` | The folder if there is one, else the sets of that Hub repository |
"""

import re
from collections.abc import Iterable
from pathlib import Path

from apt_bench.benchmark import workspace as workspaces
from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.manifest import MANIFEST_FILE, SET_NAME, SetInfo
from apt_bench.benchmark.sharing.releases import release_folders, released
from apt_bench.benchmark.sharing.repository import (
    HUB_NAME,
    FolderRepository,
    PublishedSet,
    holds_published_sets,
    published_sets,
)
from apt_bench.benchmark.sharing.unpacking import install
from apt_bench.benchmark.workspace import Workspace
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import InputError, did_you_mean

SAMPLE_NAME = "sample"

SetSource = str | Path | ImageSet
"""A set, or its name, folder or Hub repository."""
FoundSet = ImageSet | PublishedSet
"""Ready to read, or still to be downloaded and unpacked."""


class NoSuchSet(InputError):
    """The name stands for nothing on this machine, and is no Hub repository's."""


def choose_sets(sources: SetSource | Iterable[SetSource] | None, workspace: Workspace) -> list[ImageSet]:
    """The named sets, each once, downloaded if need be and checked against their digests.

    None means the workspace's sets but for those of `eval --attack`, or `sample` if it has none and nobody
    named the workspace.
    """
    if sources is None:
        sets = _default_sets(workspace)
    else:
        sets = [each for source in _listed(sources) for each in fetch_sets(source, workspace)]
    return distinct(map(workspace.verified, sets))


def set_infos(sources: SetSource | Iterable[SetSource], workspace: Workspace) -> list[SetInfo]:
    """The name, digest and source models of each named set. Only manifests are read."""
    return [each.manifest.info for source in _listed(sources) for each in find_sets(source, workspace)]


def fetch_sets(source: SetSource, workspace: Workspace, photos: str | Path | None = None) -> list[ImageSet]:
    """The sets of one name, downloaded if need be. Those already there are not checked."""
    found = find_sets(source, workspace)
    published = [each for each in found if isinstance(each, PublishedSet)]
    return [each for each in found if isinstance(each, ImageSet)] + install(published, workspace, photos)


def find_sets(source: SetSource, workspace: Workspace) -> list[FoundSet]:
    """The sets of one name, wherever they are."""
    if isinstance(source, ImageSet):
        return [source]
    folder = Path(source).expanduser()
    if is_bare_name(source):
        refuse_ambiguous(str(source), workspace, holds_sets(folder))
        own = workspace.set_folder(str(source))
        if holds_sets(own) or holds_sets(folder):
            return _in_folder(own if holds_sets(own) else folder)
        if source == SAMPLE_NAME:
            return [ImageSet.open(workspaces.SAMPLE)]
        folder = own if own.is_dir() else folder
    elif holds_sets(folder):
        return _in_folder(folder)
    elif isinstance(source, str):
        _refuse_missing_folder(source)
    if published := find_published(source):
        return [*published]
    if source and folder.is_dir():
        return _in_folder(folder)
    known = known_names(workspace)
    raise NoSuchSet(
        f"There is no set or folder called {str(source)!r}.{did_you_mean(str(source), known)} "
        f"Sets in {workspace.root} or bundled: {', '.join(known)}."
    )


def find_published(source: str | Path) -> list[PublishedSet]:
    """The sets of a published folder, a release, a release's set or a Hub repository. Else none."""
    folder = Path(source).expanduser()
    if holds_published_sets(folder):
        return published_sets(FolderRepository(folder))
    if isinstance(source, Path):
        return []
    if release := release_folders().get(source):
        return published_sets(FolderRepository(release))
    if (match := HUB_NAME.fullmatch(source)) and not folder.is_dir():
        from apt_bench.benchmark.sharing.hub import HubRepository  # loads the HTTP client

        repository = HubRepository.pin(match["repo"], match["revision"])
        note(f"Reading {repository.name}")
        return published_sets(repository)
    return [each for each in released() if each.name == source]


def known_names(workspace: Workspace) -> list[str]:
    bundled = [SAMPLE_NAME, *release_folders(), *(each.name for each in released())]
    return list(dict.fromkeys([*workspace.set_names(), *bundled]))


def is_bare_name(source: str | Path) -> bool:
    return isinstance(source, str) and re.fullmatch(SET_NAME, source) is not None


def holds_sets(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() or holds_published_sets(folder)


def refuse_ambiguous(name: str, workspace: Workspace, folder_fits: bool) -> None:
    """`folder_fits` says whether the folder called `name` holds what the command takes."""
    own = workspace.set_folder(name)
    if folder_fits and holds_sets(own) and not own.samefile(name):
        raise InputError(
            f"{name!r} is both a folder here and a set in the workspace. "
            f"Write ./{name} for the folder, or {own} for the workspace's set."
        )


def distinct(sets: Iterable[ImageSet]) -> list[ImageSet]:
    """Of sets with equal rows that were made for the same models, the first: they share their results."""
    by_identity: dict[object, ImageSet] = {}
    for image_set in sets:
        first = by_identity.setdefault(image_set.manifest.identity, image_set)
        if first.name != image_set.name:
            note(f"{image_set.name} holds the same rows as {first.name}, and is scored under that name.")
    return list(by_identity.values())


def _listed(sources: SetSource | Iterable[SetSource]) -> Iterable[SetSource]:
    return [sources] if isinstance(sources, SetSource) else sources


def _default_sets(workspace: Workspace) -> list[ImageSet]:
    found = workspace.sets()
    if sets := [each for each in found if not each.manifest.info.made_by_attack]:
        but = " but those of --attack" if len(sets) < len(found) else ""
        note(f"Scoring every set in {workspace.root}{but}: {', '.join(each.name for each in sets)}.")
        return sets
    if found:
        raise InputError(
            f"{workspace.root} holds only sets that --attack made, each for one model. Name a set, such as "
            f"{found[0].name} or {SAMPLE_NAME}."
        )
    if workspace.named:
        problem = "holds no set" if workspace.root.is_dir() else "does not exist"
        raise InputError(
            f"The workspace {workspace.root} {problem}. "
            f"Check --workspace, or name a set, such as {SAMPLE_NAME}."
        )
    note(f"There is no set in {workspace.root}, so scoring the bundled `{SAMPLE_NAME}`.")
    return [ImageSet.open(workspaces.SAMPLE)]


def _in_folder(folder: Path) -> list[FoundSet]:
    if holds_published_sets(folder):
        return [*published_sets(FolderRepository(folder))]
    return [ImageSet.open(folder)]


def _refuse_missing_folder(name: str) -> None:
    """A gate on `gate/set` must not fall back on whoever owns that name on the Hub."""
    path, match = Path(name), HUB_NAME.fullmatch(name)
    if match and not match["revision"] and path.parent.is_dir() and not path.is_dir():
        raise InputError(
            f"There is no set {path.name} in the folder {path.parent}. Check the path, or write "
            f"{name}@main for the Hub repository."
        )
