"""`apt-bench download`."""

from pathlib import Path
from typing import Annotated

import typer

from apt_bench.cli.options import WorkspaceOption


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A release such as v1, OWNER/NAME[@REVISION], or a folder from publish --dry-run.",
        ),
    ],
    photos: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Your copy of the originals, for sets that are patches."),
    ] = None,
    photos_url: Annotated[
        str | None,
        typer.Option(
            metavar="TEMPLATE",
            help="A mirror of the originals: 'https://host/{id}.png'. Default: $APT_BENCH_PHOTOS_URL, "
            "else their published addresses.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME", help="Only this set. May be repeated.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a different local set of the same name.")
    ] = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Put published sets in the workspace, checked against their digests."""
    from apt_bench.benchmark.sharing.downloading import download

    sets = download(
        source,
        photos=photos,
        photos_url=photos_url,
        only=only or (),
        overwrite=overwrite,
        workspace=workspace,
    )
    for image_set in sets:
        print(f"{image_set.name}: {len(image_set)} photos in {image_set.folder}")
