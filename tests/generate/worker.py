"""Runs `make_set` on tiny networks: worker.py PHOTOS GENERATOR OUT."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import tiny

from apt_bench.generate.run import make_set


def work(photos, generator, out):
    params = {"generator": generator, "steps": 1, "views": 2, "rate": 3e-3}
    return make_set(tiny.classifier(), photos, params=params, out=out, distance=tiny.distance())


if __name__ == "__main__":
    work(*sys.argv[1:])
