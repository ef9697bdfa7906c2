"""Build workers, which are forked from one process that has loaded the compiler."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.checkout import ROOT
from tests.support.stand_ins import doubling
from tilesched.autotune.measure.build_pool import Builders
from tilesched.autotune.measure.fork_server import ForkServer
from tilesched.autotune.measure.worker import Worker, WorkerLost
from tilesched.codegen.build import completed, make_plan
from tilesched.schedule.schedule import Schedule

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its builders")


@pytest.fixture
def server():
    yield (server := ForkServer(dict))
    server.close()


def ends(pid):
    for _ in range(500):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.01)
    return False


def test_a_forked_worker_is_replaced_after_a_deadline_or_a_death(server):
    worker, other = Worker(server.fork), Worker(server.fork)
    first, second, parent = worker.call(60, os.getpid), other.call(60, os.getpid), worker.call(60, os.getppid)
    with pytest.raises(WorkerLost, match="no answer") as lost:
        worker.call(0.1, time.sleep, 60)
    assert lost.value.timed_out and ends(first) and other.call(60, os.getpid) == second
    with pytest.raises(WorkerLost, match=r"died \(3\)"):
        worker.call(60, os._exit, 3)
    assert worker.call(60, os.getppid) == parent != os.getpid()
    assert worker.call(60, os.write, 1, b"what a library prints\n") == 22
    worker.close()
    other.close()


def test_a_server_that_dies_is_replaced_and_one_that_is_closed_is_not(server):
    old, new = Worker(server.fork), Worker(server.fork)
    orphan, first = old.call(60, os.getpid), old.call(60, os.getppid)
    os.kill(first, signal.SIGKILL)
    child, second = new.call(60, os.getpid), new.call(60, os.getppid)
    assert second != first and ends(orphan)
    server.close()
    assert ends(second) and ends(child)
    with pytest.raises(WorkerLost, match="loads the compiler died"):
        Worker(server.fork).call(60, os.getpid)
    old.close()
    new.close()


def test_nothing_outlives_a_tuner_that_is_killed():
    script = """
import os
from tilesched.autotune.measure.fork_server import ForkServer
from tilesched.autotune.measure.worker import Worker
worker = Worker(ForkServer(dict).fork)
print(worker.call(60, os.getpid), worker.call(60, os.getppid), flush=True)
os.kill(os.getpid(), 9)
"""
    pids = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=ROOT, timeout=60).stdout.split()
    assert len(pids) == 2 and all(ends(int(pid)) for pid in pids)


@pytest.mark.slow
def test_builders_start_with_the_compiler_loaded_and_build_what_this_process_does(monkeypatch, tmp_path):
    expected = make_plan(schedule := completed(Schedule(doubling(64), "sm_90a")), fallback=False)
    monkeypatch.setenv("TILESCHED_CACHE_DIR", str(tmp_path))
    builders = Builders("sm_90a")
    try:
        modules = builders.call(120, eval, "[*__import__('sys').modules]")
        assert {"tvm", "xgboost"} <= set(modules) and "torch" not in modules
        server = builders.call(60, os.getppid)
        assert len(os.listdir(f"/proc/{server}/task")) == 1  # no other thread would survive a fork
        assert builders.submit(schedule).result().variants[0].launches == expected.variants[0].launches
    finally:
        builders.close()
