"""Tables in every format: for a terminal, as Markdown, as LaTeX and as CSV."""

import html
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from rich.cells import cell_len, chop_cells

from apt_bench.reporting.tables import Table, name_parts, without_repeated_notes
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.markup import csv_text, latex_text, markdown_text, terminal_text

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = {".txt": "table", ".md": "md", ".csv": "csv", ".tex": "latex", ".html": "html", ".json": "json"}
NO_RESULTS = "There are no results yet."

GAP = "  "
NARROWEST_PAGE = 40
NARROWEST_NAME = 16
WIDEST_FIGURE = 22
WIDEST_PROSE = 100
WIDTH_FOR_ALL_DETAILS = 140

LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{array,booktabs,longtable}
\begin{document}
"""
SETS_PER_LATEX_TABLE = 3


def render(
    format: str, tables: Sequence[Table], title: str, width: int = 100, **own: Callable[[], str]
) -> str:
    """`own` adds the formats that are made from a report's data rather than its tables, such as `csv`."""
    writers = {
        "table": lambda: render_terminal(tables, width) or f"{NO_RESULTS}\n",
        "md": lambda: render_markdown(tables, title),
        "latex": lambda: render_latex(tables),
        "booktabs": lambda: render_booktabs(tables),
        **own,
    }
    require_one_of(list(writers), format, "format")
    return writers[format]()


def format_named_by[Name: str](out: Path, formats: Sequence[Name]) -> Name:
    """The one of `formats` that the suffix of the file `out` stands for."""
    by_suffix = {suffix: name for suffix, known in SUFFIXES.items() for name in formats if name == known}
    if out.is_dir() or out.suffix.lower() not in by_suffix:
        raise InputError(f"Give --format, or end --out in one of {', '.join(by_suffix)}.")
    return by_suffix[out.suffix.lower()]


def require_one_of(choices: Sequence[str], value: str, what: str) -> None:
    if value not in choices:
        raise InputError(f"There is no {what} called {value!r}. Choose from {', '.join(choices)}.")


def render_csv(frame: pd.DataFrame) -> str:
    safe = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        safe[column] = frame[column].map(lambda value: csv_text(str(value)), na_action="ignore")
    return safe.rename(columns=csv_text).to_csv(index=False, lineterminator="\n")


def render_markdown(tables: Sequence[Table], title: str) -> str:
    blocks = [block for table in without_repeated_notes(tables) for block in _markdown_blocks(table)]
    return "\n\n".join([f"# {title}", *(blocks or [NO_RESULTS])]) + "\n"


def render_html(tables: Sequence[Table]) -> str:
    """Plain tables, for a notebook."""
    return "\n".join(line for table in without_repeated_notes(tables) for line in _html_lines(table))


def render_latex(tables: Sequence[Table]) -> str:
    """A whole document. Each table carries its own notes, so that it can be copied into a paper alone."""
    blocks = ["\n".join(_latex_lines(part)) for table in tables for part in _page_wide_parts(table)]
    return "\n".join([LATEX_PREAMBLE, "\n\n".join(blocks or [NO_RESULTS]), "", r"\end{document}", ""])


def render_booktabs(tables: Sequence[Table]) -> str:
    """For `\\input` inside a paper's own float and caption. What the caption could say is in comments."""
    return "\n\\par\\medskip\n".join("\n".join(_booktabs_lines(table)) for table in tables) + "\n"


def _markdown_blocks(table: Table) -> Iterator[str]:
    def line(texts: Iterable[str]) -> str:
        return f"| {' | '.join(map(markdown_text, texts))} |"

    yield f"## {markdown_text(table.title)}"
    yield markdown_text(table.caption)
    rule = f"|{'|'.join('--:' if column.numeric else ':--' for column in table.columns)}|"
    header = line(column.heading for column in table.columns)
    yield "\n".join([header, rule, *map(line, table.texts(all_details=True))])
    if table.notes:
        yield "\n".join(f"- {markdown_text(note)}" for note in table.notes)


def _html_lines(table: Table) -> Iterator[str]:
    def element(tag: str, text: str) -> str:
        return f"<{tag}>{html.escape(terminal_text(text))}</{tag}>"

    yield f"<table>{element('caption', f'{table.title}. {table.caption}')}"
    yield f"<tr>{''.join(element('th', column.heading) for column in table.columns)}</tr>"
    yield from (f"<tr>{''.join(element('td', text) for text in row)}</tr>" for row in table.texts(True))
    yield "</table>"
    yield from (element("p", note) for note in table.notes)


def _is_ranking(table: Table) -> bool:
    return table.name_column > 0


def _page_wide_parts(table: Table) -> list[Table]:
    if _is_ranking(table):
        return [table]
    starts = range(0, len(table.figures), SETS_PER_LATEX_TABLE)
    return [table.with_columns(table.figures[start : start + SETS_PER_LATEX_TABLE]) for start in starts]


def _latex_lines(table: Table) -> Iterator[str]:
    def line(texts: Iterable[str]) -> str:
        return " & ".join(map(_breakable, texts)) + r" \\"

    name = r">{\raggedright\arraybackslash}p{0.26\linewidth}"
    figure = "r" if _is_ranking(table) else r">{\raggedleft\arraybackslash}p{0.2\linewidth}"
    layout = "".join(
        name if index == table.name_column else figure if column.numeric else "l"
        for index, column in enumerate(table.columns)
    )
    header = [r"\toprule", line(column.heading for column in table.columns), r"\midrule"]
    yield r"{\small\setlength{\LTcapwidth}{0.9\linewidth}"
    yield rf"\begin{{longtable}}{{{layout}}}"
    yield rf"\caption{{{_breakable(f'{table.title}. {table.caption}')}}} \\"
    yield from (*header, r"\endfirsthead", *header, r"\endhead")
    yield from map(line, table.texts(all_details=False))
    yield from (r"\bottomrule", r"\end{longtable}", r"\footnotesize\raggedright")
    yield from (rf"\noindent {_breakable(note)}\par" for note in table.notes)
    yield "}"


def _booktabs_lines(table: Table) -> Iterator[str]:
    def line(texts: Iterable[str]) -> str:
        return " & ".join(map(latex_text, texts)) + r" \\"

    table = table.with_columns([index for index in table.figures if table.columns[index].essential])
    yield r"% Needs \usepackage{booktabs,graphicx}."
    yield from (f"% {latex_text(text)}" for text in (f"{table.title}. {table.caption}", *table.notes))
    layout = "".join("r" if column.numeric else "l" for column in table.columns)
    yield r"{\footnotesize\setlength{\tabcolsep}{3pt}%"
    yield rf"\sbox0{{\begin{{tabular}}{{@{{}}{layout}@{{}}}}"
    yield from (r"\toprule", line(column.title for column in table.columns))
    if any(column.subtitle for column in table.columns):
        yield line(column.subtitle for column in table.columns)
    yield r"\midrule"
    yield from (line(cell.text for cell in row) for row in table.rows)
    yield from (r"\bottomrule", r"\end{tabular}}%")
    yield r"\noindent\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi}"


def _breakable(text: str) -> str:
    return r"\allowbreak{}".join(map(latex_text, name_parts(text)))


def render_terminal(tables: Sequence[Table], width: int) -> str:
    """Not rich's tables, which cannot continue below when too wide, and are slow for thousands of rows."""
    width = max(width, NARROWEST_PAGE)
    return "\n".join("\n".join(_section(table, width)) + "\n" for table in without_repeated_notes(tables))


def wrap(text: str, width: int) -> list[str]:
    """Breaks at spaces, and within a word that is too long, after its punctuation."""
    if cell_len(text) <= width:
        return [text]
    lines = [""]
    for word in re.findall(r"\S+\s*", text):
        parts = [word] if cell_len(word.rstrip()) <= width else name_parts(word)
        for piece in (piece for part in parts for piece in chop_cells(part, width)):
            if cell_len((lines[-1] + piece).rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def _section(table: Table, width: int) -> Iterator[str]:
    prose = min(width, WIDEST_PROSE)
    title = wrap(terminal_text(table.title), prose)
    yield from title
    yield "═" * max(map(cell_len, title))
    yield from wrap(terminal_text(table.caption), prose)
    body = [[terminal_text(text) for text in row] for row in table.texts(width >= WIDTH_FOR_ALL_DETAILS)]
    headings = [terminal_text(column.heading) for column in table.columns]
    widths = [_column_width(*column) for column in zip(headings, *body, strict=True)]
    longest_name = max(cell_len(row[table.name_column]) for row in (headings, *body))
    widths[table.name_column] = min(longest_name, NARROWEST_NAME)
    for shown in _pages(table, widths, width):
        spare = width - _span([widths[index] for index in shown])
        sizes = [
            min(longest_name, widths[i] + max(spare, 0)) if i == table.name_column else widths[i]
            for i in shown
        ]
        numeric = [table.columns[index].numeric for index in shown]
        yield ""
        yield from _lines([headings[index] for index in shown], sizes, numeric)
        yield GAP.join("─" * size for size in sizes)
        for row in body:
            yield from _lines([row[index] for index in shown], sizes, numeric)
    if table.notes:
        yield ""
    for note in table.notes:
        first, *rest = wrap(terminal_text(note), prose - len(GAP))
        yield from (first, *(GAP + line for line in rest))


def _column_width(heading: str, *texts: str) -> int:
    """A heading gives way by breaking at its spaces."""
    return min(WIDEST_FIGURE, max(1, *map(cell_len, (*heading.split(), *texts))))


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)


def _pages(table: Table, widths: list[int], width: int) -> list[list[int]]:
    """The columns of each part of the table. Every part starts with the row's name."""
    leading = list(range(table.name_column + 1))
    pages: list[list[int]] = []
    for index in table.figures:
        if not pages or _span([widths[shown] for shown in (*pages[-1], index)]) > width:
            pages.append(leading.copy())
        pages[-1].append(index)
    return pages


def _lines(texts: list[str], sizes: list[int], numeric: list[bool]) -> Iterator[str]:
    for line in zip_longest(*map(wrap, texts, sizes, strict=True), fillvalue=""):
        yield GAP.join(map(_padded, line, sizes, numeric, strict=True)).rstrip()


def _padded(text: str, size: int, to_the_right: bool) -> str:
    padding = " " * (size - cell_len(text))
    return padding + text if to_the_right else text + padding
