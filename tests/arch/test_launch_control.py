"""Cluster launch control, as a way to `persist`."""

import numpy as np
import pytest

import tilesched as ts
from tests.emulator import Fault, emulate
from tests.support import (
    assert_matches,
    build_quietly,
    by_rule,
    choosing,
    inputs_for,
    launches_of,
    widened,
    with_feature,
)
from tests.support.matmul_checks import check_matmul
from tilesched.arch.sm100 import launch_control
from tilesched.schedules import attention, gemm, grouped_gemm

TARGET = with_feature("launch control", "sm_100a")


def stealing(operator, target=TARGET, **choices):
    s = by_rule(operator, chooser=choosing(launch=True, **choices), target=target)
    assert launches_of(s)[-1].unit.steals and not launches_of(s)[-1].unit.persistent
    return s


def test_blocks_take_over_one_another(execute_or_simulate):
    check_matmul(execute_or_simulate, stealing(gemm(128, 7 * 16, 64), "sm_100a", columns=16))


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    "target, choices",
    [
        ("sm_100a", {"columns": 32, "cluster": (2, 2)}),
        ("sm_100a", {"pair": False, "columns": 32, "cluster": (1, 2)}),
        ("sm_120a", {"columns": 32}),
        ("sm_120a", {"columns": 32, "copies": "cp.async"}),
    ],
)
def test_more_tiles_than_the_ring_has_stages(execute, target, choices):
    check_matmul(execute, stealing(gemm(300, 400, 72, epilogue="bias"), target, **choices), epilogue="bias")


@pytest.mark.slow
def test_causal_attention(execute):
    s = stealing(op := attention(1, 6, 300, 64, causal=True))
    q, k, v = widened(arrays := inputs_for(op))
    scores = np.where(np.tri(300, dtype=bool), q @ k.swapaxes(-1, -2) / 8, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    assert_matches(execute(s, *arrays), weights / weights.sum(-1, keepdims=True) @ v, 0.02)


def test_a_tensor_may_give_fewer_tiles_than_were_launched(execute):
    s = stealing(op := grouped_gemm(4, 200, 64, 64), pair=False, columns=32)
    a, b, _ = arrays = inputs_for(op)
    arrays[2] = ends = np.array([0, 0, 130, 200], "int32")
    groups = np.searchsorted(ends, np.arange(200), "right")
    assert_matches(execute(s, *arrays), np.einsum("ik,ijk->ij", *widened([a, b[groups]])))


def test_the_emulator_notices_a_response_that_is_not_released(monkeypatch):
    monkeypatch.setattr(launch_control, "_release", lambda signals, ring, _: signals.advance(ring, "read"))
    s = stealing(op := gemm(128, 40 * 16, 64), "sm_100a", columns=16)
    with pytest.raises(Fault, match="deadlock"):
        emulate(s, *inputs_for(op))


def test_ampere_refuses_it():
    s = ts.Schedule(gemm(128, 128, 64), "sm_80")
    s.bind(rows := s.split(s.axes("C")[0], 64)[0])
    with pytest.raises(ts.ScheduleError, match="sm_80 has no dynamic tile scheduler"):
        s.persist(rows, dynamic=True)


@pytest.mark.parametrize("target", ["sm_100a", pytest.param("sm_120a", marks=pytest.mark.slow)])
def test_it_assembles(target):
    kernel = build_quietly(stealing(gemm(4096, 4096, 4096), target))
    assert "clusterlaunchcontrol.try_cancel" in kernel.ptx and not kernel.report().warnings
