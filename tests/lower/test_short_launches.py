"""Horizontal fusion, and loads that come before the wait for the previous kernel."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.emulator.launch import lower_once, run
from tests.support import TARGET, by_rule
from tilesched.codegen.build import completed, make_plan, with_constant_inputs
from tilesched.ir.lowered.thread import Branch, Ptx
from tilesched.ir.program import descend
from tilesched.lower.early_loads import with_constants
from tilesched.lower.launches import split_launches
from tilesched.lower.passes import lower_unit


def product(n, rows, depth):
    shapes = {"W": (rows, depth), "x": (depth,), "r": (rows,)}
    W, x, r = inputs = [te.placeholder(shape, "float16", f"{name}{n}") for name, shape in shapes.items()]
    k = te.reduce_axis((0, depth), "k")
    P = te.compute((rows,), lambda i: te.sum(W[i, k].astype("float32") * x[k], k), f"P{n}")
    return inputs, te.compute((rows,), lambda i: P[i] + r[i], f"y{n}")


def products(*rows, depth=512):
    """Each matrix times a vector of its own, plus a residual."""
    own = [product(n, count, depth) for n, count in enumerate(rows)]
    return ts.Operator([x for inputs, _ in own for x in inputs], [y for _, y in own])


def arrays(operator):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x.shape_at({})).astype(x.dtype) for x in operator.signature.inputs]


def assert_products(found, inputs):
    for y, (w, x, r) in zip(found, zip(*[iter(inputs)] * 3, strict=True), strict=True):
        np.testing.assert_allclose(y, w.astype("float64") @ x + r, rtol=1e-4, atol=1e-3)


def test_independent_short_kernels_share_a_launch(execute):
    s = by_rule(operator := products(3, 70, 17))
    assert len(lower_once(s)[1]) == 1
    assert_products(execute(s, *(inputs := arrays(operator))), inputs)


def test_a_kernel_passes_an_unrelated_one_but_not_its_source(execute):
    X, Z = te.placeholder((300, 300), "float32", "X"), te.placeholder((7,), "float32", "Z")
    k, r = te.reduce_axis((0, 300), "k"), te.reduce_axis((0, 300), "r")
    rows = te.compute((300,), lambda i: te.sum(X[i, k], k), "rows")
    peak = te.compute((), lambda: te.max(rows[r], r), "peak")
    s = ts.Schedule(ts.Operator([X, Z], [peak, te.compute((7,), lambda i: Z[i] * 2, "doubled")]), TARGET)
    x, z = arrays(s.operator)
    assert len(lower_once(s)[1]) == 2
    found = execute(s, x, z)
    np.testing.assert_allclose(found[0], x.sum(1, "float64").max(), rtol=1e-5)
    assert (found[1] == z * 2).all()


def test_kernels_stay_apart_where_one_may_overwrite_what_the_other_reads():
    X, k = te.placeholder((64,), "float32", "X"), te.reduce_axis((0, 64), "k")
    outputs = [te.compute((), lambda: te.sum(X[k], k), "total"), te.compute((64,), lambda i: X[i] + 1, "Y")]
    assert len(lower_once(ts.Schedule(ts.Operator([X], outputs), TARGET))[1]) == 2


def instructions(body):
    for node, _ in descend(body):
        if isinstance(node, Branch):
            yield from (x for _, arm in node.arms for x in instructions(arm))
        elif isinstance(node, Ptx):
            yield node.opcode


def test_only_constant_inputs_are_loaded_before_the_wait():
    s = completed(by_rule(operator := products(4, depth=1024), target="sm_90a"))
    counts = []
    for constants in ((), ["W0"], ["W0", "r0"]):
        (unit,) = with_constants(split_launches(s.program, s.target, "product"), constants)
        opcodes = list(instructions((launch := lower_unit(unit)).program.body))
        assert opcodes.count("griddepcontrol.wait") == 1
        before = opcodes[: opcodes.index("griddepcontrol.wait")]
        assert not any(x.startswith("st.") for x in before)
        counts.append(sum(x.startswith("ld.global") for x in before))
        assert_products([run(s.program, [launch], *(inputs := arrays(operator)))], inputs)
    assert counts[0] == 0 < counts[1] == counts[2] - 1


@pytest.mark.slow
def test_a_kernel_with_constant_inputs_waits_for_all_earlier_work():
    plan = make_plan(s := completed(by_rule(products(64), target="sm_90a")), fallback=False)
    assert [x.variants[0].launches[0].overlaps for x in (plan, with_constant_inputs(plan, s, ["W0"]))] == [True, False]
