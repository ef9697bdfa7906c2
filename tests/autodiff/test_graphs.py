"""The gradients of whole graphs, as users write them."""

import pytest

pytest.importorskip("torch")

from benchmarks.graphs import random_graph
from benchmarks.graphs.cases import named_cases
from tests.autodiff.checks import assert_gradients, by_rule_with, errors_beside_pytorch

pytestmark = pytest.mark.first_case_quick
WITH_GRADIENTS = [case for case in named_cases() if case.family != "argmax"]


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.sampled(4)
def test_a_random_graph(seed):
    graph = random_graph(seed, small=True)
    assert_gradients(graph.operator, graph.pytorch, graph.arrays())


@pytest.mark.parametrize("case", WITH_GRADIENTS, ids=lambda case: case.name)
def test_a_named_graph(case):
    graph = case.graph(small=True)
    assert_gradients(graph.operator, graph.pytorch, graph.arrays())


@pytest.mark.parametrize(("seed", "target"), [(8, "sm_90a"), (37, "sm_90a"), (108, "sm_100a"), (149, "sm_80")])
def test_the_kernels_err_at_most_twice_as_much_as_pytorch(seed, target, execute):
    graph = random_graph(seed, small=True)
    errors = errors_beside_pytorch(graph.operator, graph.pytorch, graph.arrays(), by_rule_with(execute, target=target))
    assert all(ours <= 2 * theirs for ours, theirs in errors), errors
