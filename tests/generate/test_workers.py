"""Real processes, really killed."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
from generate.worker import work

from apt_bench.benchmark.imageset import ImageSet

PHOTOS = 24
PATIENCE = 300


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["apt_bench.generate.run", "diffusers.models.autoencoders"])
    return context


@pytest.fixture
def job(tmp_path, generator):
    return tiny.photo_folder(tmp_path / "many", PHOTOS), generator


def saved(out):
    return len(list(out.glob(".unfinished/rows/*.parquet")))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def run_to_the_end(processes, *jobs):
    workers = [processes.Process(target=work, args=job) for job in jobs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(PATIENCE)
    assert [worker.exitcode for worker in workers] == [0] * len(jobs)
    return ImageSet.open(jobs[0][-1])


def test_ten_kills_and_two_runs_at_once_change_no_pixel(processes, job, tmp_path):
    calm = run_to_the_end(processes, (*job, tmp_path / "calm"))
    expected, interrupted = calm.manifest.digest, 0
    assert sum(row.image != row.original for row in calm) > PHOTOS / 2
    out, moments = tmp_path / "killed", random.Random(0)
    for target in sorted(moments.choices(range(1, PHOTOS + 1), k=9)) + [PHOTOS]:  # noqa: RUF005
        before, worker = saved(out), processes.Process(target=work, args=(*job, out))
        worker.start()
        wait_for(lambda: saved(out) >= target or not worker.is_alive())  # noqa: B023
        time.sleep(moments.uniform(0, 0.1))
        worker.kill()
        worker.join()
        assert saved(out) >= before or (out / "manifest.json").exists()
        interrupted += not (out / "manifest.json").exists()
    assert interrupted >= 5
    resumed = run_to_the_end(processes, (*job, out))
    resumed.verify()
    assert resumed.manifest.digest == expected

    shared = run_to_the_end(processes, *[(*job, tmp_path / "shared")] * 2)
    shared.verify()
    assert shared.manifest.digest == expected
    assert len((tmp_path / "shared.log").read_text().splitlines()) == PHOTOS
    assert not (shared.folder / ".unfinished").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
def test_torchrun_with_a_killed_worker_resumes_with_one(job, tmp_path):
    out = tmp_path / "set"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with subprocess.Popen([*launch, Path(__file__).with_name("worker.py"), *job, out]) as torchrun:
        wait_for(lambda: saved(out) >= 2 or torchrun.poll() is not None)
        children = "".join(path.read_text() for path in Path(f"/proc/{torchrun.pid}/task").glob("*/children"))
        assert len(children.split()) == 2
        os.kill(int(children.split()[0]), signal.SIGKILL)
    assert torchrun.returncode != 0
    assert 2 <= saved(out) < PHOTOS
    image_set = work(*job, out)
    image_set.verify()
    assert sorted(int(row.id.split("/")[1]) for row in image_set) == list(range(PHOTOS))
