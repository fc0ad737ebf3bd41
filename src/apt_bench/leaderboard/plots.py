"""A ranking and a transfer matrix as plots for a paper. Every mark has its model's name beside it."""

from typing import TYPE_CHECKING

import numpy as np

from apt_bench.benchmark.severity import SEVERITIES
from apt_bench.leaderboard.ranking import Ranking, Standing
from apt_bench.reporting.sheet import new_plot, plot_text
from apt_bench.reporting.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DARK, LIGHT, GREY = "#1f5fd0", "#c9daf6", "#8a93a3"
LINE_STYLES = ("-", "--", ":", "-.")


def severity_curve(standing: Standing) -> list[float]:
    """Accuracy from the originals to the full edits. Empty unless every severity was scored."""
    scores = standing.scores
    if not (scores and scores.score and scores.severities):
        return []
    return [one.value for one in (scores.clean_accuracy, *scores.severities) if one]


def plot_ranking(ranking: Ranking) -> Figure:
    """A bar for each model, and where it ranks by score, the ranked models' severity curves."""
    shown = [(one, one.scores, one.figure) for one in ranking.standings if one.scores and one.figure]
    curves = ranking.by_score and bool(ranking.ranked)
    figure = new_plot(7 + 4 * curves, max(3.2, 1.2 + 0.24 * len(shown)))
    bars, *rest = figure.subplots(1, 1 + curves, squeeze=False)[0]
    names = [plot_text(one.label + " (unranked)" * (one.rank is None)) for one, *_ in shown]
    values, lows, highs = (
        np.array([100 * getattr(e, end) for *_, e in shown]) for end in ("value", "low", "high")
    )
    places = range(len(shown))
    bars.barh(
        places,
        [100 * scores.clean_accuracy.value for _, scores, _ in shown],
        color=LIGHT,
        label="Clean accuracy",
    )
    bars.barh(
        places,
        values,
        0.5,
        xerr=np.array([values - lows, highs - values]).clip(0),
        color=[DARK if one.rank else GREY for one, *_ in shown],
        error_kw={"elinewidth": 0.8},
        label=f"{'Score' if ranking.by_score else 'Accuracy on the edits'}, with 95% interval",
    )
    bars.set_yticks(places, names, fontsize=8)
    bars.set(xlabel="%", xlim=(0, 100), ylim=(len(shown) - 0.4, -0.6))
    bars.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, fontsize=8, frameon=False)
    for axes in rest:
        _curves(axes, ranking.ranked)
    return figure


def plot_transfer(table: Table) -> Figure:
    rates = np.array([[cell.value for cell in row[1:]] for row in table.rows], float)
    figure = new_plot(4.5 + 0.9 * rates.shape[1], 1.4 + 0.27 * len(rates))
    axes = figure.subplots()
    figure.colorbar(axes.pcolormesh(100 * rates, cmap="Oranges", vmin=0, vmax=100), label="Success rate (%)")
    for (row, column), rate in np.ndenumerate(rates):
        text, colour = table.rows[row][column + 1].text, "white" if rate > 0.65 else "black"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", fontsize=8, color=colour)
    sets, victims = [column.subtitle for column in table.columns[1:]], [row[0].text for row in table.rows]
    axes.set_xticks(np.arange(len(sets)) + 0.5, [*map(plot_text, sets)], fontsize=8, rotation=30, ha="right")
    axes.set_yticks(np.arange(len(victims)) + 0.5, [*map(plot_text, victims)], fontsize=8)
    axes.invert_yaxis()
    return figure


def _curves(axes: Axes, standings: list[Standing]) -> None:
    for index, one in enumerate(standings):
        style = LINE_STYLES[index // 10 % len(LINE_STYLES)]
        axes.plot(100 * np.array(severity_curve(one)), f"{style}C{index % 10}", label=plot_text(one.label))
    axes.set_xticks((0, *SEVERITIES), ["clean", *map(str, SEVERITIES)])
    axes.set(xlabel="Severity", ylabel="Accuracy (%)", ylim=(0, 100))
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=7, frameon=False)
