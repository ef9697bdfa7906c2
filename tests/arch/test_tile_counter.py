"""The atomic counter with which `persist(dynamic=True)` shares out tiles on Hopper."""

import pytest

import tilesched as ts
from tests.emulator import Fault, emulate
from tests.support import assert_matches, by_rule, choosing, inputs_for, launches_of, widened
from tests.support.matmul_checks import check_matmul
from tilesched.arch.sm90 import tile_counter
from tilesched.codegen.build import completed, make_plan
from tilesched.schedule.handles import Loop
from tilesched.schedules import gemm

pytestmark = pytest.mark.first_case_quick


def counting(operator, cluster=(1, 1)):
    s = by_rule(operator, chooser=choosing(rows=(64, 1), columns=16, cluster=cluster), target="sm_90a")
    s.persist(Loop(next(name for name, loop in s.program.loops.items() if loop.persistent)), dynamic=True)
    return s


def by_threads(size):
    """One role both takes the tiles and works on them."""
    s = ts.Schedule(gemm(size, 8, 8), "sm_90a")
    s.bind(rows := s.split(s.axes("C")[0], 4)[0])
    for name in reversed([x for x in s.program.operations if x != "C"]):
        s.compute_at(name, rows)
    s.persist(rows, dynamic=True)
    return s


def test_more_tiles_than_the_ring_has_stages(execute):
    check_matmul(execute, s := counting(gemm(100, 6 * 16, 64)))
    assert launches_of(s)[-1].unit.counter and launches_of(s)[-1].unit.persistent


@pytest.mark.parametrize("size", [50, 1])
def test_a_kernel_without_a_producer(execute, size):
    s = by_threads(size)
    a, b = widened(arrays := inputs_for(s.operator))
    assert_matches(execute(s, *arrays), a @ b.T)


def test_the_emulator_notices_a_number_that_is_read_too_early(monkeypatch):
    waiting = tile_counter.Signals.wait
    monkeypatch.setattr(
        tile_counter.Signals, "wait", lambda self, ring, *x: ring.name == "responses" or waiting(self, ring, *x)
    )
    with pytest.raises((AssertionError, Fault)):
        check_matmul(emulate, counting(gemm(100, 6 * 16, 64)))


def test_clusters_are_refused():
    with pytest.raises(ts.ScheduleError, match="only single blocks take tiles dynamically"):
        launches_of(counting(gemm(256, 64, 64), cluster=(2, 1)))


@pytest.mark.parametrize("shared", [True, False])
def test_the_plan_has_the_counter_in_its_workspace(shared):
    variant = make_plan(completed(by_threads(50)), fallback=False, shared=shared).variants[0]
    (counter,) = variant.workspaces
    assert [counter.name in launch.tensors for launch in variant.launches] == [True, True]
