"""Contact sheets and plots, as PNG, JPEG, WebP, PDF or SVG."""

import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from apt_bench.photos.pixels import Pixels
from apt_bench.reporting.formats import wrap
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import atomic_writer
from apt_bench.runtime.markup import terminal_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".pdf": "pdf", ".svg": "svg"}
LONGEST_SIDE = {"webp": 16383, "jpeg": 65500}
INK, MUTED, RIGHT, WRONG = "#17202c", "#566173", "#1b6e3c", "#b3261e"

MARGIN, GAP, HEADER, LINE, LABEL_WIDTH = 20, 6, 62, 19, 160
NARROWEST, WIDEST_STRIP = 640, 2100
SMALLEST_TILE, SMALLEST_TILE_WITH_HEADING = 84, 192
LONGEST_TEXT = 300


class Tile(NamedTuple):
    image: Pixels | Image.Image
    heading: str = ""
    detail: str = ""
    colour: str = INK
    """Of the heading."""


@dataclass(frozen=True)
class Strip:
    """A row of tiles, with its label, detail and warning to the left."""

    label: str
    tiles: Sequence[Tile] = ()
    detail: str = ""
    warning: str = ""
    credit: str = ""
    blank: str = ""
    """Why there are no tiles."""


class _Text(NamedTuple):
    x: int
    y: int
    text: str
    size: int
    colour: str


class _Photo(NamedTuple):
    x: int
    y: int
    image: Image.Image


@dataclass(frozen=True)
class Sheet:
    strips: Sequence[Strip]
    title: str = ""
    subtitle: str = ""
    credits: Sequence[str] = ()
    size: int | None = None
    """The side that images are fitted to. Default: the longest of any."""
    across: int = 1
    """Strips side by side."""

    @cached_property
    def image(self) -> Image.Image:
        size, parts = self._layout()
        sheet = Image.new("RGB", size, "white")
        pen = ImageDraw.Draw(sheet)
        for part in parts:
            if isinstance(part, _Photo):
                sheet.paste(part.image, part[:2])
            else:
                pen.text((part.x, part.y + part.size), part.text, part.colour, _font(part.size), "ls")
        return sheet

    def figure(self) -> Figure:
        """The same with text as text, and each photo at its own resolution. A pixel is a point."""
        (width, height), parts = self._layout()
        figure = new_plot(width / 72, height / 72, layout="none")
        axes = figure.add_axes((0, 0, 1, 1))
        for part in parts:
            if isinstance(part, _Photo):
                box = part.x, part.x + part.image.width, part.y + part.image.height, part.y
                axes.imshow(part.image, extent=box, interpolation="none")
            else:
                axes.text(part.x, part.y + part.size, plot_text(part.text), size=part.size, color=part.colour)
        axes.set(xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()
        return figure

    def _layout(self) -> tuple[tuple[int, int], list[_Text | _Photo]]:
        side = self._tile_side()
        strips = self._wrapped(max(1, WIDEST_STRIP // (side + GAP)))
        strip_width = LABEL_WIDTH + max(len(strip.tiles) for strip in strips) * (side + GAP) - GAP
        width = max(NARROWEST, MARGIN + self.across * (strip_width + MARGIN))
        inner = width - 2 * MARGIN
        parts: list[_Text | _Photo] = [
            _line(MARGIN, MARGIN - 4, self.title, inner, 22),
            _line(MARGIN, MARGIN + 27, self.subtitle, inner, 14, MUTED),
        ]
        top = MARGIN + HEADER * bool(self.title)
        for first in range(0, len(strips), self.across):
            row = [
                part
                for column, strip in enumerate(strips[first : first + self.across])
                for part in _strip_parts(
                    strip, MARGIN + column * (strip_width + MARGIN), top, inner // self.across, side
                )
            ]
            parts += row
            top = GAP + max(part.y + (side if isinstance(part, _Photo) else LINE) for part in row)
        parts += [
            _line(MARGIN, top + n * LINE, text, inner, 12, MUTED) for n, text in enumerate(self.credits)
        ]
        shown = [part for part in parts if isinstance(part, _Photo) or part.text]
        return (width, top + len(self.credits) * LINE + MARGIN), shown

    def _tile_side(self) -> int:
        """Small images are enlarged by a whole factor, so that their pixels stay square."""
        tiles = [tile for strip in self.strips for tile in strip.tiles]
        size = self.size or max(max(_as_image(tile.image).size) for tile in tiles)
        if any(tile.heading for tile in tiles):
            return size * -(-SMALLEST_TILE_WITH_HEADING // size)
        return size * max(1, SMALLEST_TILE // size)

    def _wrapped(self, most: int) -> list[Strip]:
        """Tiles that do not fit go on in a block below."""
        return [
            replace(strip, tiles=strip.tiles[first : first + most])
            for first in range(0, max(len(strip.tiles) for strip in self.strips), most)
            for strip in self.strips
            if strip.tiles[first:] or not first
        ]


def difference(original: Pixels, edit: Pixels, amplify: float) -> Pixels:
    """Mid-grey where nothing changed."""
    amplified = 128 + amplify * (edit.astype(np.float32) - original)
    return np.asarray(amplified.round().clip(0, 255), dtype=np.uint8)


def new_plot(width: float, height: float, layout: str = "constrained") -> Figure:
    """In inches."""
    from matplotlib.figure import Figure  # slow to import

    return Figure(figsize=(width, height), dpi=120, layout=layout)  # type: ignore[arg-type]


def plot_text(text: str) -> str:
    """matplotlib reads what stands between two dollar signs as a formula, and hides a legend's `_name`."""
    text = terminal_text(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def picture_format(out: str | Path) -> str:
    path = Path(out).expanduser()
    if path.is_dir() or path.suffix.lower() not in FORMATS:
        raise InputError(
            f"A picture needs the name of a file that ends in one of {', '.join(FORMATS)}: {out}"
        )
    return FORMATS[path.suffix.lower()]


def save_picture(picture: Sheet | Figure, out: str | Path) -> Path:
    """In the format that the suffix of `out` names."""
    path, format = Path(out).expanduser(), picture_format(out)
    with atomic_writer(path) as stream:
        if isinstance(picture, Sheet) and format not in ("pdf", "svg"):
            if format in LONGEST_SIDE and max(picture.image.size) > LONGEST_SIDE[format]:
                raise InputError(
                    f"The picture is too large for {path.suffix}. Show fewer photos, or use .png."
                )
            picture.image.save(stream, format, quality=92)
            return path
        from matplotlib import rc_context

        figure = picture.figure() if isinstance(picture, Sheet) else picture
        # Publishers refuse matplotlib's default Type 3 fonts.
        with rc_context({"pdf.fonttype": 42, "image.composite_image": False}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure.savefig(stream, format=format)
    return path


def _strip_parts(strip: Strip, x: int, y: int, width: int, side: int) -> Iterator[_Text | _Photo]:
    beside = [(line, 15, INK) for line in wrap(terminal_text(strip.label[:LONGEST_TEXT]), 17)[:3]]
    beside += [(text, 12, colour) for text, colour in ((strip.detail, MUTED), (strip.warning, WRONG)) if text]
    for number, (text, size, colour) in enumerate(beside):
        yield _line(x, y + number * LINE, text, LABEL_WIDTH - GAP, size, colour)
    x, width = x + LABEL_WIDTH, width - LABEL_WIDTH
    for number, line in enumerate(textwrap.wrap(strip.blank, width // 8, max_lines=4)):
        yield _line(x, y + number * LINE, line, width, 14, MUTED)
    lefts = range(x, x + len(strip.tiles) * (side + GAP), side + GAP)
    for left, tile in zip(lefts, strip.tiles, strict=True):
        image = _as_image(tile.image)
        resample = Image.Resampling.NEAREST if max(image.size) <= side else Image.Resampling.LANCZOS
        yield _Photo(left, y, ImageOps.pad(image, (side, side), resample, color="white"))
    y += side + 2
    if any(tile.heading for tile in strip.tiles):
        yield from (
            _line(at, y, t.heading, side, 15, t.colour) for at, t in zip(lefts, strip.tiles, strict=True)
        )
        y += LINE
    if any(tile.detail for tile in strip.tiles):
        yield from (_line(at, y, t.detail, side, 12, MUTED) for at, t in zip(lefts, strip.tiles, strict=True))
        y += LINE
    if strip.credit:
        yield _line(x, y, strip.credit, width - MARGIN, 11, MUTED)


def _as_image(image: Pixels | Image.Image) -> Image.Image:
    return (image if isinstance(image, Image.Image) else Image.fromarray(image)).convert("RGB")


def _line(x: int, y: int, text: str, width: int, size: int, colour: str = INK) -> _Text:
    """Cut to `width` pixels."""
    shown = kept = terminal_text(text[:LONGEST_TEXT])
    while kept and _font(size).getlength(shown) > width:
        kept = kept[:-1]
        shown = f"{kept}..."
    return _Text(x, y, shown, size, colour)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's own font lacks the accented letters that authors' names have."""
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
