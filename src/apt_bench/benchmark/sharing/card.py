"""A repository's card. Each set owns one config and one marked section; the rest is the owner's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import yaml

from apt_bench.benchmark.manifest import Manifest, Network
from apt_bench.benchmark.result import SetReport
from apt_bench.benchmark.set_figures import FIGURES, written_figures
from apt_bench.benchmark.sharing.originals import is_web_address
from apt_bench.benchmark.sharing.repository import Listing, set_path
from apt_bench.models.identity import ModelIdentity
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.markup import markdown_text

MAX_CREDITED_PHOTOS = 1000
UNNAMED_REPOSITORY = "path/to/this/folder"

INTRODUCTION = """\
# Edited photos for measuring robustness

Each config is one set made with apt-bench: photos, and edits of them that are meant to fool a classifier
while they keep the photo's class. A row's `status` is `fooled` or `resisted` by the model that the set was
made for, or `skipped` and unedited where that model was already wrong.
"""
ACCESS_PROMPT = (
    "These sets are derived from photos that have their own licences and terms of use. "
    "By asking for access you agree to keep to them."
)
SAMPLES = "The set holds no photo: each original is an unattacked sample of the generator above."
FORMS = {
    "images": "Each row holds the `original` and the edited `image`.",
    "patches": (
        "Each row holds a `patch` in place of the two images: a WebP of edit - original + 128, or null for "
        "no change. Sums wrap around modulo 256, or are clipped where the row says `lossy`. "
        "`apt-bench download` applies the patches to the originals, which it fetches from `original_url` or "
        "reads from `--photos DIR`. A patch shows the outlines of its photo, so the photo's licence applies "
        "to it."
    ),
}

Credits = dict[tuple[str | None, str | None], list[tuple[str, str | None]]]
"""For each author and licence, the id and the page of each photo."""


@dataclass
class Card:
    header: dict[str, Any]
    body: str

    @classmethod
    def new(cls) -> Self:
        tags = ["apt-bench", "adversarial", "robustness"]
        return cls({"task_categories": ["image-classification"], "tags": tags}, INTRODUCTION)

    @classmethod
    def read(cls, path: Path) -> Self:
        from huggingface_hub import RepoCard

        try:
            parsed = RepoCard(path.read_text(encoding="utf-8"))
            card = cls(parsed.data.to_dict(), parsed.text.lstrip("\n"))  # type: ignore[no-untyped-call]
            card.header["configs"] = list(card._configs().values())
        except ValueError, KeyError, TypeError, yaml.YAMLError:
            raise InputError(
                "The header of the repository's README.md is not valid, so its configs could not be kept. "
                "Mend it and publish again."
            ) from None
        return card

    def _configs(self) -> dict[str, Any]:
        return {config["config_name"]: config for config in self.header.get("configs", ())}

    @property
    def config_names(self) -> list[str]:
        return list(self._configs())

    def put_set(self, manifest: Manifest, credits: Credits, listing: Listing, repo: str | None) -> None:
        name, configs = manifest.name, self._configs()
        paths = [set_path(name, shard.path) for shard in manifest.shards]
        default = {"default": True} if configs.get(name, {}).get("default") else {}
        if name == "default":
            # The name makes it the default, and `datasets` refuses a repository with two.
            for config in configs.values():
                config.pop("default", None)
        elif len(configs) == 1 and name not in configs:
            # A lone config loads without its name. It goes on doing so beside a second one.
            next(iter(configs.values()))["default"] = True
        configs[name] = {"config_name": name, "data_files": [{"split": "test", "path": paths}], **default}
        self.header["configs"] = list(configs.values())
        # Sizes and columns that another tool recorded under this name would make `datasets` reject the rows.
        if infos := self.header.pop("dataset_info", None):
            infos = infos if isinstance(infos, list) else [infos]
            if others := [info for info in infos if info.get("config_name", "default") != name]:
                self.header["dataset_info"] = others

        start, end = f"<!-- start of set {name} -->\n", f"<!-- end of set {name} -->\n"
        section = start + set_section(manifest, credits, listing, repo) + end
        before, _, rest = self.body.partition(start)
        _, found, after = rest.partition(end)
        if found:
            self.body = before + section + after
        else:
            self.body = f"{self.body.replace(start, '').rstrip()}\n\n{section}"

    def set_licenses(self, before: Mapping[str, Listing], after: Mapping[str, Listing]) -> None:
        """Lists the licences of the sets, and keeps any that the owner declared for something else."""
        listed = self.header.get("license") or []
        licenses = {*listed} if isinstance(listed, list) else {listed}
        if set(self.config_names) <= set(after):
            licenses -= {listing.license for listing in before.values()}
        licenses |= {listing.license for listing in after.values() if listing.license}
        self.header.pop("license", None)
        if licenses:
            self.header["license"] = sorted(licenses) if len(licenses) > 1 else licenses.pop()

    def add_access_form(self) -> None:
        self.header.setdefault("extra_gated_prompt", ACCESS_PROMPT)

    def render(self) -> str:
        return f"---\n{yaml.safe_dump(self.header, allow_unicode=True)}---\n\n{self.body}"


def set_section(manifest: Manifest, credits: Credits, listing: Listing, repo: str | None) -> str:
    """A set's name, a repository's name and a licence id match patterns that are safe in code."""
    source = repo or UNNAMED_REPOSITORY
    counts = ", ".join(f"{count} {markdown_text(status)}" for status, count in manifest.counts.items())
    declared = (
        f"The set is published under `{listing.license}`." if listing.license else "No licence is declared."
    )
    origin = [
        f"{declared} Each photo stays under its own licence. All were cropped and resized, and those "
        "that are not `skipped` were given to the recipe above to edit.",
        _credits(credits),
    ]
    noun = "photos"
    if manifest.settings.kind == "samples":
        noun, origin = "generated images", [f"{declared} {SAMPLES}"]
    paragraphs = [
        f"## `{manifest.name}`",
        f"{manifest.n} {noun}: {counts}. {FORMS[listing.form]}",
        "```python\nfrom datasets import load_dataset\n\n"
        f'rows = load_dataset("{source}", "{manifest.name}", split="test")\n```',
        f"```sh\napt-bench download {source} --set {manifest.name}\n"
        f"apt-bench eval --model resnet50 {manifest.name}\n```",
        "### Recipe",
        _recipe(manifest),
        "### Metrics",
        _metrics(listing.report) if listing.report else "Not measured before publishing. `eval` prints them.",
        *_flags(manifest),
        "### Licence and credits",
        *origin,
    ]
    return "\n" + "\n\n".join(paragraphs) + "\n\n"


def _flags(manifest: Manifest) -> list[str]:
    if not manifest.flagged:
        return []
    table = _table("Photo", list(manifest.flagged.items()), "Reason")
    return [
        "### Flagged rows",
        "These edits fail by eye. They stay in the set, but rankings leave them out.",
        table,
    ]


def _table(heading: str, rows: list[tuple[str, str]], values: str = "Value") -> str:
    lines = (f"| {markdown_text(name)} | {markdown_text(value)} |" for name, value in rows)
    return "\n".join([f"| {heading} | {values} |", "|---|---|", *lines])


def _recipe(manifest: Manifest) -> str:
    settings = manifest.settings
    networks: list[tuple[str, ModelIdentity | Network]] = [
        *(("Source model", source) for source in settings.sources),
        *settings.networks.items(),
    ]
    rows = [
        ("Recipe", settings.recipe_name),
        *((key, json.dumps(value, ensure_ascii=False)) for key, value in settings.recipe.items()),
        ("Seed", str(settings.seed)),
        *((role, f"{each.name} (weights {each.weights[:12]})") for role, each in networks),
        ("Digest of the set", manifest.digest),
    ]
    return _table("Setting", rows)


def _metrics(report: SetReport) -> str:
    written = written_figures(report)
    rows = [
        (figure.card_title.format(n=report.set.n), written.get(figure.field, "not measured"))
        for figure in FIGURES
        if figure.card_title
    ]
    return _table("Metric", rows + [(f"Network for {use}", name) for use, name in report.networks.items()])


def _credits(credits: Credits) -> str:
    if not credits:
        return "The source of the photos gave no credits."
    if sum(map(len, credits.values())) > MAX_CREDITED_PHOTOS:
        return "The `author`, `page` and `license` columns credit each photo."
    lines = ["| Author | Photos | Licence |", "|---|---|---|"]
    for (author, terms), photos in credits.items():
        links = ", ".join(_link(photo_id, page) for photo_id, page in photos)
        lines.append(
            f"| {markdown_text(author or 'unknown')} | {links} | {_link(terms or 'unknown', terms)} |"
        )
    return "\n".join(lines)


def _link(text: str, url: str | None) -> str:
    if url is None or not is_web_address(url):
        return markdown_text(text)
    address = quote(url, safe=":/?=&#%@+,;")
    return f"<{address}>" if text == address else f"[{markdown_text(text)}]({address})"
