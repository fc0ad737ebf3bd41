"""The figures of a `SetReport`: their order, their titles and how each is written."""

from typing import NamedTuple

from apt_bench.benchmark.result import SetReport

SHARE, DECIMAL = "z.1%", ".3f"


class Figure(NamedTuple):
    field: str
    style: str
    """For `format`."""
    board_title: str
    """The leaderboard names a figure in its notes by what stands before the first comma."""
    card_title: str | None
    """None where a dataset card leaves the figure out."""


FIGURES = (
    Figure("edited", ",", "Edited photos", None),
    Figure("success_rate", SHARE, "Success on the source, %", "Success rate on the source model"),
    Figure("success_after_jpeg", SHARE, "Success after JPEG, %", "Success rate after JPEG at quality 30"),
    Figure("success_after_blur", SHARE, "Success after blur, %", "Success rate after blur"),
    Figure("lpips", DECIMAL, "LPIPS, mean", "Mean LPIPS"),
    Figure("max_distance", DECIMAL, "Distance, largest", "Largest distance"),
    Figure("local_distance", DECIMAL, "Worst local change, mean", "Mean of the worst local change"),
    Figure("max_local_distance", DECIMAL, "Worst local change, largest", "Largest local change"),
    Figure("fid", "z.1f", "FID", "FID, over {n} pairs"),
    Figure("clip_similarity", DECIMAL, "CLIP similarity", "CLIP similarity"),
    Figure("clip_top1", SHARE, "CLIP top-1, edits, %", "CLIP top-1, edited"),
    Figure("clip_top1_clean", SHARE, "CLIP top-1, clean, %", "CLIP top-1, clean"),
    Figure("clip_top5", SHARE, "CLIP top-5, edits, %", "CLIP top-5, edited"),
    Figure("clip_top5_clean", SHARE, "CLIP top-5, clean, %", "CLIP top-5, clean"),
)


def written_figures(report: SetReport) -> dict[str, str]:
    """By field, without those that are blank."""
    return {
        figure.field: format(value, figure.style)
        for figure in FIGURES
        if (value := getattr(report, figure.field)) is not None
    }
