"""Who took a photo, and under which licence."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from apt_bench.benchmark.rows import Row
from apt_bench.runtime.markup import terminal_text

if TYPE_CHECKING:
    from apt_bench.photos.source import Photo

# There are endless ways to withhold a photo, so only known licences count. NoDerivatives forbids an edit.
_OPEN_LICENCE = re.compile(
    r"(?!.*(\bnd\b|no.?deriv))"
    r"(https?://(www\.)?creativecommons\.org/|cc.?(by|0)|creative commons|public domain"
    r"|(mit|apache|bsd)([ -]licen[sc]e)?([ -]\d.*)?$)",
    re.IGNORECASE | re.DOTALL,
)
_CREATIVE_COMMONS = re.compile(r"https?://creativecommons\.org/licenses/([a-z-]+)/(\d\.\d)/?")


@dataclass(frozen=True)
class Credit:
    author: str | None
    page: str | None
    """An http(s) address, as is `license_page`."""
    license: str | None
    license_page: str | None

    @classmethod
    def of(cls, row: Row | Photo) -> Self:
        licence = row.license or ""
        if known := _CREATIVE_COMMONS.fullmatch(licence):
            licence = f"CC {known[1].upper()} {known[2]}"
        author = terminal_text(row.author or "")
        return cls(author or None, _link(row.page), terminal_text(licence) or None, _link(row.license))

    @property
    def text(self) -> str:
        return ", ".join(filter(None, [self.author and f"Photo by {self.author}", self.license, self.page]))


def declares_licence(licence: str | None) -> bool:
    """Whether it is one that lets a site show the photo and its edit."""
    return bool(_OPEN_LICENCE.match(licence or ""))


def _link(address: str | None) -> str | None:
    is_web = address and address.isprintable() and re.fullmatch(r"https?://\S+", address, re.IGNORECASE)
    return address if is_web else None
