"""What makes a search and a worker quick changes none of their results."""

import gc
import random

import pytest

import tilesched as ts
from tests.support.checkout import ROOT, python
from tilesched.autotune.search.space import Space
from tilesched.codegen.collection import rare_collections
from tilesched.schedule.memo import memoised
from tilesched.schedule.targets import resolve_target
from tilesched.schedules import attention, default_rule, gemm


@pytest.mark.parametrize("declare", [lambda: gemm(512, 512, 4096), lambda: attention(1, 2, 512, 64, causal=True)])
def test_candidates_are_those_of_an_ordinary_schedule(declare):
    space, rng = Space(operator := declare(), resolve_target("h100"), None, {}), random.Random(0)
    candidates = list(filter(None, (space.realise({}, rng) for _ in range(8))))
    assert len(candidates) > 1
    for candidate in candidates:
        choices = dict(candidate.choices)
        default_rule(s := ts.Schedule(operator, "h100", lambda name, _, choices=choices: choices[name]))
        assert s.trace.to_json() == candidate.schedule.trace.to_json()


@pytest.mark.parametrize(("chooses", "runs"), [(False, 1), (True, 3)])
def test_a_part_runs_once_unless_it_chooses_even_on_a_copy(chooses, runs):
    calls = []

    @memoised
    def part(s):
        calls.append(s.copy().choose("dropped", [1, 2]) if chooses else None)

    def rule(s):
        part(s)
        default_rule(s)

    space = Space(gemm(128, 128, 128), resolve_target("h100"), rule, {})
    assert all(space.realise({}) for _ in range(3))
    assert len(calls) == runs


def test_the_collector_is_restored_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(ValueError), rare_collections(), rare_collections():
        raise ValueError
    assert gc.get_threshold() == before


@pytest.mark.slow
def test_a_warm_worker_compiles_without_loading_pytorch(tmp_path):
    script = """
from tilesched.autotune.measure.warm_up import warm_up
warm_up("h100")
import sys, tilesched as ts
ts.compile(ts.schedules.softmax(8, 64), "h100")
print("torch" in sys.modules)
"""
    assert python("-c", script, cwd=tmp_path, path=ROOT).strip() == "False"
