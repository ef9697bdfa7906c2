"""Work that Hopper's kernels leave out or move, without changing a result."""

import re

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import assert_matches, axis, by_rule, choosing, f32, inputs_for, launches_of, widened
from tests.support.attention_checks import check_library
from tests.support.matmul_checks import check_matmul
from tilesched.codegen.build import completed
from tilesched.ir.lowered.sync import WaitGroup
from tilesched.ir.lowered.task import IfAny, Task
from tilesched.ir.program import For, descend
from tilesched.lower.passes import lower
from tilesched.schedules import gemm, mla_decode

pytestmark = pytest.mark.first_case_quick
HOPPER = "sm_90a"


def statements(s):
    """The consumer role's statements, each with whether it is in the mainloop."""
    (launch,) = lower(completed(s).program, s.target, "kernel")
    return [
        (node, any(isinstance(x, For) and x.kind == "serial" for x in path))
        for node, path in descend(launch.unit.streams["math"])
    ]


@pytest.mark.parametrize("delay", [(True, True), (False, False)])
@pytest.mark.parametrize("relaxed", [True, False])
def test_rows_whose_maxima_grow_at_different_rates(execute, relaxed, delay):
    """A step adds from nothing to 8 to a row's scores, so the warps of one warpgroup rescale at different steps."""

    def prepare(inputs):
        inputs["Q"][..., 0], inputs["K"][..., 0] = np.linspace(0, 8, 128), np.arange(400) / 11

    chooser = choosing(relaxed=relaxed, delay=delay, step=64)
    s = check_library(execute, 1, 1, 128, 32, kv_length=400, lse=True, prepare=prepare, target=HOPPER, chooser=chooser)
    body = statements(s)
    tests = [node for node, _ in body if isinstance(node, IfAny)]
    assert bool(tests) == relaxed
    assert not any(isinstance(node, WaitGroup) for test in tests for node in test.body)
    branched = {id(node) for test in tests for node in test.body}
    tasks = [(node, looped) for node, looped in body if isinstance(node, Task) and id(node) not in branched]
    rows = {(task.combiner, task.lanes) for task, looped in tasks if looped and task.name.startswith(("peak", "total"))}
    assert rows == {("add", "apart"), (None, None)} | (set() if relaxed else {("max", None)})


@pytest.mark.parametrize(("shape", "in_flight"), [((128, 1), 1), ((128, 1, "alternate"), 1), ((128, 2), 0)])
def test_only_a_lone_warpgroup_keeps_a_stage_until_its_next_step(shape, in_flight):
    s = by_rule(gemm(4096, 4096, 4096), chooser=choosing(rows=shape, columns=128), target=HOPPER)
    drains = [
        node for node, looped in statements(s) if looped and isinstance(node, WaitGroup) and node.queue == "wgmma"
    ]
    assert {node.pending for node in drains} == {in_flight}


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("shape", [(128, 2), (64, 1)])
def test_a_bias_comes_with_the_operands(execute, shape, shared):
    chooser = choosing(rows=shape, columns=64, vectors=shared, parts=1, swapped=(False, False))
    s = by_rule(gemm(300, 200, 72, epilogue="bias+relu"), chooser=chooser, target=HOPPER)
    copies = [op for op in s.program.operations.values() if "bias" in op.sources and op.role == "loader"]
    assert len(copies) == shared
    check_matmul(execute, s, epilogue="bias+relu")


@pytest.mark.parametrize("after_tanh", [lambda y: y, lambda y: 1 + y], ids=["alone", "plus one"])
def test_a_choice_between_computed_values_takes_no_branch(after_tanh, execute):
    X = te.placeholder((8, 4096), "float32", "X")
    s = by_rule(ts.Operator([X], [te.compute(X.shape, lambda i, j: after_tanh(te.tanh(X[i, j])))]), target=HOPPER)
    x = np.resize(np.float32([*np.linspace(-12, 12, 4001), -np.inf, np.inf, np.nan, 1e-20]), (8, 4096))
    assert " bra" not in ts.build(s).report().launches[0].ptx
    np.testing.assert_allclose(execute(s, x), after_tanh(np.tanh(x.astype("float64"))), rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(("m", "n", "rows"), [(150, 264, (128, 2)), (128, 256, (64, 1))])
def test_a_residual_waits_in_registers_through_the_mainloop(m, n, rows, execute):
    A, B, R = (te.placeholder(shape, "bfloat16") for shape in ((m, 128), (n, 128), (m, n)))
    k = axis(128)
    P = te.compute((m, n), lambda i, j: te.sum(f32(A[i, k]) * f32(B[j, k]), k))
    operator = ts.Operator([A, B, R], [te.compute((m, n), lambda i, j: f32(P[i, j].astype("bfloat16")) + f32(R[i, j]))])
    s = by_rule(operator, chooser=choosing(rows=rows, epilogue=True), target=HOPPER)
    ((launch,), (a, b, r)) = launches_of(s), widened(inputs := inputs_for(operator))
    assert len(launch.unit.storage.packed) == 1 and "exchange" not in str(launch.unit)
    assert_matches(execute(s, *inputs), (a @ b.T).astype(inputs[0].dtype).astype("float64") + r)


def test_fragments_that_threads_store_fill_whole_sectors():
    s = by_rule(mla_decode(2, 64, 128, 576, 512), chooser=choosing(parts=1), target=HOPPER)
    assert set(re.findall(r"st\.global\S*", ts.build(s).report().launches[0].ptx)) == {"st.global.v2.b32"}
