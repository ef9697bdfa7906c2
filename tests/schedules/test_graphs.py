"""Whole graphs as users write them, by the default rule, against PyTorch in float64."""

import pytest

pytest.importorskip("torch")

from benchmarks.graphs.cases import Case, named_cases
from benchmarks.graphs.named import named_graph, spellings_of
from tests.schedules.emulate_graphs import check
from tests.support import by_rule, launches_of, workspace_of

pytestmark = pytest.mark.first_case_quick


@pytest.mark.parametrize("case", named_cases()[::-1], ids=lambda case: case.name)
@pytest.mark.sampled(2)
def test_a_named_graph(case, execute):
    # A layer's other spellings need its structure, and not its default's many tiles.
    sizes = {"dim": 32, "hidden": 136} if case.family == "llama-layer" and case.spelling else {}
    check(named_graph(case.family, small=True, **dict(case.spelling), **sizes), execute)


@pytest.mark.parametrize("case", [*map(Case, range(20))], ids=lambda case: case.name)
@pytest.mark.sampled(3)
def test_a_random_graph(case, execute):
    """`python -m tests.schedules.emulate_graphs` takes any number of seeds."""
    check(case.graph(small=True), execute)


TARGETS = ["sm_90a", "sm_80", "sm_100a"]
MIB = 2**20
# The most launches, and the most bytes of workspace if none is reused.
PLANS = {
    "llama-layer": (8, 150 * MIB),
    "linear-cross-entropy": (3, 2 * MIB),
    "qkv-rope": (1, 0),
    "lora": (2, MIB),
    "two-scores": (1, 0),
    "two-values": (1, 0),
    "sum-of-squares": (2, MIB),
    "column-sum": (2, MIB),
    "argmax": (2, MIB),
    "group-norm": (1, 0),
}


def spelled(name, spelling, target):
    return pytest.param(name, spelling, target, id=f"{name} {spelling} {target}")


@pytest.mark.parametrize(
    ("name", "spelling", "target"),
    [spelled(name, spelling, "sm_90a") for name in PLANS for spelling in spellings_of(name)]
    + [spelled(name, {}, target) for name in PLANS for target in TARGETS[1:]],
)
@pytest.mark.sampled(2)
def test_launches_and_workspace(name, spelling, target):
    s, (launches, size) = by_rule(named_graph(name, **spelling).operator, target=target), PLANS[name]
    if (name, target) == ("llama-layer", "sm_80"):  # a head of K and one of V do not fit its accumulators together
        launches += 1
    assert len(launches_of(s)) <= launches and workspace_of(s) <= size


def test_each_cut_of_a_layer_has_its_reason():
    s = by_rule(named_graph("llama-layer").operator)
    stored = [x for x in s.program.buffers if x.memory == "global" and x.name in s.program.operations]
    assert all(x.why and x.dtype == "bfloat16" for x in stored if not s.program.is_output(x.name))
