import json
import pickle

import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.support import TARGET, assert_matches, axis, build_quietly, by_rule, inputs_for, widened
from tests.support.graphs import GRAPHS, softmax_of, tensor
from tilesched.schedules import gemm

every_graph = pytest.mark.parametrize("name", GRAPHS)


def schedules_of(operator):
    """With no schedule, and with the default rule's where that is another."""
    bare, ruled = ts.Schedule(operator, TARGET), by_rule(operator)
    return [bare, *[ruled] * any(step.primitive not in ("split", "bind") for step in ruled.trace.steps)]


@every_graph
def test_interpreter(name):
    x = GRAPHS[name]()
    for what in (x.operator, by_rule(x.operator)):
        assert_matches(ts.interpret(what, *x.inputs, **x.scalars), x.expected, x.tolerance)


@every_graph
def test_generated_code(name, execute):
    x = GRAPHS[name]()
    for s in schedules_of(x.operator):
        assert_matches(execute(s, *x.inputs, **x.scalars), x.expected, x.tolerance)


@every_graph
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_assembles(name):
    for s in schedules_of(GRAPHS[name]().operator):
        assert ".entry" in build_quietly(s).ptx


@every_graph
def test_json_round_trip(name):
    operator = GRAPHS[name]().operator
    for copy in (
        ts.Operator.from_json(json.loads(json.dumps(operator.to_json()))),
        pickle.loads(pickle.dumps(operator)),
    ):
        assert (copy.program, copy.name, copy.key) == (operator.program, operator.name, operator.key)


def test_keys_differ_between_graphs():
    assert len({example().operator.key for example in GRAPHS.values()}) == len(GRAPHS)


def scaled_rows(names, factor=2.0, dtype="float32"):
    m, n, a, b = te.var(names[0]), te.var(names[1]), *(te.var(name, "float32") for name in names[2:4])
    X, k, at = tensor(m, n, dtype=dtype, name=names[4]), axis(n, names[5]), tensor(m, dtype="int32", name=names[6])
    Y = te.compute((m,), lambda i: te.sum(X[(i + at[i] + n) % m, k] * a * factor + b, axis=k), names[7])
    return ts.Operator([X, at], [Y], names[7])


def test_key_ignores_names_and_nothing_else():
    assert len({scaled_rows(names).key for names in ("abcdefgh", "hgfedcba", "mnyxAkBC", "nmxyXiXX")}) == 1
    assert len({scaled_rows("abcdefgh", *rest).key for rest in [(2.0,), (3.0,), (2.0, "float16")]}) == 3


def test_at_gives_the_operator_of_that_size():
    symbolic = gemm("m", 24, "k")
    assert symbolic.at({"m": 40, "k": 16}).key == gemm(40, 24, 16).key
    assert symbolic.at({"m": 1, "k": 16}).key == gemm(1, 24, 16).key
    assert symbolic.at({"m": 40}).key == gemm(40, 24, "depth").key
    with pytest.raises(ts.ArgumentError, match="no variable 'n'"):
        symbolic.at({"n": 8})


@pytest.mark.parametrize("scheduled", [False, True])
def test_region_of_an_operator_too_large_to_compute(scheduled):
    operator = gemm(100_000, 100_000, 16, epilogue="bias")
    a, b, bias = widened(inputs := inputs_for(operator))
    found = ts.interpret(by_rule(operator) if scheduled else operator, *inputs, region=np.s_[250:260, -7:])
    assert_matches(found, a[250:260] @ b[-7:].T + bias[-7:])


@every_graph
def test_region(name):
    x = GRAPHS[name]()
    if all(tensor.shape for tensor in x.operator.signature.outputs):
        expected = tuple(np.asarray(e)[1:3] for e in (x.expected if isinstance(x.expected, tuple) else [x.expected]))
        for what in (x.operator, by_rule(x.operator)):
            assert_matches(ts.interpret(what, *x.inputs, region=np.s_[1:3], **x.scalars), expected, x.tolerance)


def test_exact_never_rounds():
    X = tensor(4, 50, dtype="bfloat16")
    (x,) = inputs_for(operator := ts.Operator([X], [topi.nn.softmax(X)]))
    found = ts.interpret(operator, x, exact=True)
    assert found.dtype == "float64"
    np.testing.assert_allclose(found, softmax_of(x.astype("float64")), rtol=1e-13)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        pytest.param(lambda X: topi.sort(X), "te.extern", id="extern"),
        pytest.param(lambda X: topi.add(X, tensor(4, name="bias")), "bias, which is not among", id="missing input"),
        pytest.param(lambda X: te.compute((4,), lambda i: X[i, i + 1]), "outside .* from 1 to 4", id="beyond the end"),
        pytest.param(
            lambda X: te.compute((4,), lambda i: X[i - 1, 0]), "outside .* from -1 to 2", id="before the start"
        ),
        pytest.param(lambda X: te.compute((33,), lambda h: X[h // 8, 0]), "outside", id="groups that do not divide"),
        pytest.param(lambda X: topi.cast(X, "uint64"), "not supported", id="dtype"),
        pytest.param(lambda X: X[0, 0], "list of tvm.te tensors", id="no tensor"),
    ],
)
def test_refusal(output, words):
    X = tensor(4, 4)
    with pytest.raises(ts.DeclarationError, match=words):
        ts.Operator([X], [output(X)])


def test_read_outside_a_symbolic_extent_is_refused_at_the_call():
    X, Y = tensor(te.var("m")), tensor(te.var("n"))
    operator = ts.Operator([X, Y], [te.compute(X.shape, lambda i: X[i] + Y[i])])
    assert ts.interpret(operator, *inputs_for(operator, m=3, n=4)).shape == (3,)
    with pytest.raises(ts.ArgumentError, match="m = 4 and n = 3"):
        ts.interpret(operator, *inputs_for(operator, m=4, n=3))
