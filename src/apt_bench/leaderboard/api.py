"""The leaderboard, in every format."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, get_args

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.result import Result
from apt_bench.benchmark.sets import NoSuchSet, SetSource, find_sets
from apt_bench.benchmark.store import COMMITTED, ResultStore, model_key, set_key
from apt_bench.benchmark.workspace import Workspace
from apt_bench.leaderboard import tables
from apt_bench.leaderboard.attacks import AttackComparison, attack_comparisons, plot_attacks
from apt_bench.leaderboard.board import Board, read_board
from apt_bench.leaderboard.plots import plot_ranking, plot_transfer
from apt_bench.leaderboard.ranking import Ranking, Standing, rank, rankings
from apt_bench.leaderboard.rows import sets_on_this_machine
from apt_bench.reporting.formats import format_named_by, render, render_csv, render_html, require_one_of
from apt_bench.reporting.sheet import save_picture
from apt_bench.reporting.tables import Table, counted, estimate_cell
from apt_bench.runtime.errors import InputError, some_of
from apt_bench.runtime.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

TITLE = "apt-bench leaderboard"
Format = Literal["table", "md", "csv", "latex", "booktabs", "html"]
Kind = Literal["ranking", "transfer", "sets", "attacks"]
USUAL_KINDS: tuple[Kind, ...] = ("ranking", "transfer", "sets")


@dataclass(frozen=True)
class PageOptions:
    width: int = 100
    """Of the terminal table, in columns."""
    gallery: int = 8
    """How many edits of each set the site shows."""
    unlicensed_photos: bool = False
    """Whether the site may show photos that declare no open licence."""


@dataclass(frozen=True, repr=False)
class Leaderboard:
    board: Board
    public: bool = False
    """Whether the results are for other people than whoever scored them."""
    distance: float | None = None
    """At which attacks are compared."""

    @classmethod
    def load(
        cls,
        workspace: str | Path | Workspace | None = None,
        *,
        results: str | Path | None = None,
        released: bool = False,
        sets: SetSource | Iterable[SetSource] = (),
        distance: float | None = None,
    ) -> Self:
        """The workspace's results beside the committed ones for the same sets.

        `released` reads the committed results alone, and `results` another folder of results alone.
        `sets` keeps only those named, and ranks them together.
        """
        workspace = Workspace.at(workspace)
        only, named = _named_sets([sets] if isinstance(sets, SetSource) else list(sets), workspace)
        on_disk = sets_on_this_machine(workspace, named)
        if released or results is not None:
            return cls(read_board(chosen_store(results, released), None, only, on_disk), True, distance)
        if not (only or workspace.store.result_paths()):
            raise InputError(
                f"There are no results in {workspace.root} yet. Score a model with `apt-bench eval --model "
                "resnet18`, see the committed results with `apt-bench leaderboard --released`, or name "
                "another workspace with --workspace."
            )
        return cls(read_board(workspace.store, COMMITTED, only, on_disk), False, distance)

    @cached_property
    def rankings(self) -> list[Ranking]:
        return rankings(self.board)

    @cached_property
    def attacks(self) -> list[AttackComparison]:
        return attack_comparisons(self.board, self.distance)

    def frame(self, table: Kind = "ranking") -> pd.DataFrame:
        """One kind of table, as unrounded fractions of 1."""
        import pandas as pd  # slow to import

        require_one_of(get_args(Kind), table, "table")
        records: dict[Kind, Callable[[], list[tables.Record]]] = {
            "ranking": lambda: tables.ranking_records(self.board, self.rankings),
            "transfer": lambda: tables.transfer_records(self.board),
            "sets": lambda: tables.sets_records(self.board, self.public),
            "attacks": lambda: [record for comparison in self.attacks for record in comparison.records()],
        }
        frame = pd.DataFrame(records[table]())
        return frame.astype({column: "Int64" for column in ("rank", "n") if column in frame})

    def render(
        self, format: Format = "table", table: Kind | None = None, options: PageOptions = PageOptions()
    ) -> str:
        """The ranking, transfer and sets, unless `table` picks one kind. CSV holds one kind, and `booktabs`
        the first table of one: by default the ranking.
        """
        require_one_of(get_args(Kind), table or "ranking", "table")
        kinds = [table] if table else USUAL_KINDS
        shown = [each for kind in kinds for each in self._tables(kind)]
        return render(
            format,
            shown[:1] if format == "booktabs" else shown,
            TITLE,
            options.width,
            csv=lambda: render_csv(self.frame(table or "ranking")),
            html=lambda: self._site(kinds, options),
        )

    def save(
        self,
        out: str | Path,
        format: Format | None = None,
        table: Kind | None = None,
        options: PageOptions = PageOptions(),
    ) -> Path:
        """Returns the file written. The format defaults to the one that the suffix of `out` names."""
        path, format = destination(Path(out), format)
        write_atomically(path, self.render(format, table, options).encode())
        return path

    def plot(self, table: Kind = "ranking") -> Figure:
        """Of the first ranking or transfer matrix, or of the attacks."""
        require_one_of(("ranking", "transfer", "attacks"), table, "plot")
        if table == "attacks":
            return plot_attacks(self.attacks)
        if not self.rankings:
            raise InputError("There are no results to plot.")
        return plot_ranking(self.rankings[0]) if table == "ranking" else plot_transfer(self._tables(table)[0])

    def save_plot(self, out: str | Path, table: Kind = "ranking") -> Path:
        return save_picture(self.plot(table), out)

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        sets = self.board.sets
        models = counted(len({key for scored in sets for key in scored.results}), "model")
        return f"<Leaderboard of {models} on {some_of([scored.label for scored in sets]) or 'no set'}>"

    def _repr_html_(self) -> str:
        return render_html(self._tables("ranking"))

    @cached_property
    def _matrices(self) -> list[Ranking]:
        """One over each whole group, with the models in the order of its leading ranking."""
        found = []
        for group in self.board.groups:
            leading = next(ranking for ranking in self.rankings if ranking.sets[0] in group)
            whole = leading if leading.sets == group else rank(self.board, group)
            places = {standing.key: place for place, standing in enumerate(leading.standings)}
            whole.standings.sort(key=lambda standing: places.get(standing.key, len(places)))
            found.append(whole)
        return found

    def _tables(self, kind: Kind) -> list[Table]:
        if kind == "ranking":
            return [tables.ranking_table(self.board, ranking) for ranking in self.rankings]
        if kind == "transfer":
            return [tables.transfer_table(self.board, matrix) for matrix in self._matrices]
        if kind == "attacks":
            return [comparison.table() for comparison in self.attacks]
        return [tables.sets_table(self.board, self.public)] if self.board.sets else []

    def _site(self, kinds: Sequence[Kind], options: PageOptions) -> str:
        from apt_bench.leaderboard.site.page import render_site

        others = self._tables("attacks") if "attacks" in kinds else []
        others += [tables.sets_table(self.board, public=True)] if "sets" in kinds and self.board.sets else []
        return render_site(
            TITLE,
            self.board,
            self.rankings if "ranking" in kinds else [],
            self._matrices if "transfer" in kinds else [],
            others,
            options.gallery if len(kinds) > 1 else 0,
            options.unlicensed_photos,
        )


@dataclass(frozen=True)
class Placement:
    """Where a model stands among the committed results."""

    ranking: Ranking
    standing: Standing

    def __str__(self) -> str:
        ranking, standing = self.ranking, self.standing
        if standing.verdict.unranked:
            return (
                f"{standing.label} would be unranked on {ranking.name}: {standing.verdict.unranked.reason}."
            )
        figure = "a score" if ranking.by_score else "an accuracy"
        ties = some_of([ranking.standings[place].label for place in standing.ties])
        return (
            f"{standing.label} would rank {standing.rank} of {len(ranking.ranked)} on {ranking.name}, with "
            f"{figure} of {estimate_cell(standing.figure).joined()}{f', tied with {ties}' * bool(ties)}."
        )


def placement(results: Result | Sequence[Result]) -> Placement | None:
    """Where one model's results would rank on the released board. None if their sets are not on it."""
    own = [results] if isinstance(results, Result) else results
    # A breaking distance comes from a set made for one model, on which there is no other to rank.
    own = [result for result in own if not result.breaking and COMMITTED.result_paths(result.set)]
    if not own:
        return None
    board = read_board(own, COMMITTED)
    keys = {model_key(result.model) for result in own}
    for ranking in rankings(board):
        theirs = [one for one in ranking.standings if one.local or one.key in keys]
        if theirs and all(scored.committed for scored in ranking.sets):
            return Placement(ranking, theirs[0])
    return None


def chosen_store(results: str | Path | None, released: bool = False) -> ResultStore:
    """The folder `results`, or else the committed results."""
    if results is None:
        return COMMITTED
    if released:
        raise InputError("--released and --results each choose the results to read. Give only one.")
    store = ResultStore(Path(results).expanduser())
    if not store.result_paths():
        raise InputError(
            f"There are no results in {store.folder}. Give a folder that holds a folder of result files for "
            "each set, such as apt-runs/results or leaderboard/results."
        )
    return store


def destination(out: Path, format: Format | None) -> tuple[Path, Format]:
    """The file to write and its format. A site goes to `index.html` when `out` is a folder."""
    out = out.expanduser()
    format = format or format_named_by(out, get_args(Format))
    if format == "html" and (out.is_dir() or out.suffix.lower() != ".html"):
        if out.is_file():
            raise InputError(
                f"{out} is a file. For a site, give --out a folder or a name that ends in .html."
            )
        return out / "index.html", format
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    return out, format


def _named_sets(
    sources: Sequence[SetSource], workspace: Workspace
) -> tuple[dict[str, list[str]], list[ImageSet]]:
    """The keys that each name stands for, and those sets that are on disk.

    Results outlive their set, so a name that stands for nothing is left to be matched against them.
    """
    keys: dict[str, list[str]] = {}
    on_disk: list[ImageSet] = []
    for source in sources:
        found = []
        with suppress(NoSuchSet):
            found = find_sets(source, workspace)
        name = source.name if isinstance(source, ImageSet) else str(source)
        keys[name] = [*keys.get(name, ()), *(set_key(each.manifest.info) for each in found)]
        on_disk += [each for each in found if isinstance(each, ImageSet)]
    return keys, on_disk
