"""How far and how long each task descends by default."""

from apt_bench.synth.canvas import Canvas, Effort
from apt_bench.synth.options import SynthOptions

AUTHORS_SIZE = 224

# For digits, and for photos at 224 px. The photos' radii for the first six tasks are the authors'.
EFFORTS = {
    "sample": (Effort(30, 4), Effort(60, 40)),
    "inpaint": (Effort(30, 4), Effort(200, 21.6)),
    "translate": (Effort(60, 6), Effort(200, 80)),
    "upscale": (Effort(30, 3.5), Effort(50, 15)),
    "sketch": (Effort(30, 5), Effort(60, 40)),
    "paint": (Effort(60, 5), Effort(140, 70)),
    "invert": (Effort(400, first_length=2), Effort(1000, first_length=4)),
    "interpolate": (Effort(60, first_length=0.5), Effort(1000, first_length=2)),
    "visualize": (Effort(100, 12), Effort(200, 100)),
    "add": (Effort(60, 4), Effort(100, 30)),
}


def effort_for(task: str, canvas: Canvas, options: SynthOptions) -> Effort:
    """Lengths grow with a photo's side, so that each pixel changes by as much at any size."""
    effort, scale = (EFFORTS[task][0], 1.0) if canvas.grey else (EFFORTS[task][1], canvas.size / AUTHORS_SIZE)
    return Effort(
        options.steps or effort.steps,
        options.radius or scale * effort.radius,
        effort.first_length and scale * effort.first_length,
    )
