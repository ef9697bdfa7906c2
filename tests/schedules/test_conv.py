"""Convolutions as implicit GEMMs, from the library and from topi, with their gradients."""

import random

import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.support import (
    assert_matches,
    axis,
    build_quietly,
    by_rule,
    choosing,
    f32,
    inputs_for,
    launches_of,
    lowered_to,
    widened,
)
from tilesched.arch.target import find_target
from tilesched.autotune.api.graph import Graph
from tilesched.ir.evaluate import evaluate
from tilesched.runtime.binding import dense_view, locate
from tilesched.schedules import conv, default_rule

TARGETS = ["sm_90a", "sm_100a", "sm_120a", "sm_80"]


def by_pytorch(arrays, size, stride=1, padding=None, dilation=1, groups=1, layout="nhwc", transposed=False, **options):
    """The result, and its gradients by X and W as a function of the result's."""
    torch = pytest.importorskip("torch")
    leaves = [torch.from_numpy(x).requires_grad_() for x in widened(arrays)]
    x, w = (y.movedim(-1, 1) if layout == "nhwc" else y for y in leaves[:2])
    padding = [int(n) for n in (np.array(w.shape[2:]) - 1) * dilation // 2] if padding is None else padding
    function = getattr(torch.nn.functional, f"conv{'_transpose' * transposed}{x.ndim - 2}d")
    bias = leaves[2] if options.get("epilogue") else None
    y = function(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
    y = y.movedim(1, -1) if layout == "nhwc" else y
    y = (y + leaves[3]).relu() if options.get("epilogue") else y
    return y.detach().numpy(), lambda dy: [g.numpy() for g in torch.autograd.grad(y, leaves[:2], torch.from_numpy(dy))]


def stored(s):
    """The intermediates that go through memory."""
    program = s.program
    return [x for x in program.operations if program.by_name[x].memory == "global" and not program.is_output(x)]


def check(execute, target, shape, options, chooser=None, backward=False, wrt=("X", "W")):
    batch, channels, filters, size = shape
    arrays = inputs_for(conv(*shape, **options))
    expected, gradients = by_pytorch(arrays, size, **options)
    op = conv("n" if batch == 3 else batch, channels, filters, size, **options)
    if not backward:
        assert_matches(execute(s := by_rule(op, chooser=chooser, target=target), *arrays), expected)
        return s
    forward, op = ts.vjp(op, list(wrt))
    results = ts.interpret(forward, *arrays)
    dy = np.random.default_rng(1).integers(-1, 2, expected.shape).astype(arrays[0].dtype)
    s = by_rule(op, chooser=chooser, target=target)
    found = execute(s, *arrays, *(results if isinstance(results, tuple) else [results]), dy)
    wanted = tuple(x for name, x in zip("XW", gradients(dy.astype("float64")), strict=True) if name in wrt)
    assert_matches(found, wanted if wanted[1:] else wanted[0])
    return s


FUSED = {
    "odd": ((3, 40, 24, (7, 9)), {"epilogue": "bias+residual+relu"}),
    "strided": ((2, 64, 32, (11, 8)), {"kernel": (3, 2), "stride": (2, 3), "padding": (2, 0), "dilation": (2, 1)}),
    "one dimension": ((2, 32, 16, (75,)), {"kernel": 5}),
    "three dimensions": ((1, 32, 16, (4, 5, 6)), {"kernel": (2, 3, 1), "padding": (1, 1, 0)}),
    "groups": ((2, 128, 64, (6, 6)), {"groups": 2}),
    "one tap": ((2, 64, 32, (9, 9)), {"kernel": 1, "stride": 2}),
    "powers of two": ((2, 32, 16, (16, 16)), {}),
}
OTHERS = {
    "channels first": ((2, 24, 40, (7, 9)), {"layout": "nchw", "epilogue": "bias+residual+relu"}),
    "stem": ((2, 3, 64, (14, 14)), {"kernel": 7, "stride": 2}),
    "patches": ((2, 3, 48, (16, 16)), {"kernel": 4, "stride": 4, "padding": 0, "layout": "nchw"}),
    "transposed": ((2, 32, 16, (5, 4)), {"kernel": 4, "stride": 2, "padding": 1, "transposed": True}),
    "unaligned": ((2, 20, 12, (6, 5)), {}),
    "pointwise": ((2, 64, 32, (7, 7)), {"kernel": 1}),
}


@pytest.mark.first_case_quick
@pytest.mark.parametrize("case, target", [(x, t) for n, x in enumerate(FUSED) for t in TARGETS[n % 2 :: 2]])
def test_it_is_one_launch_that_reads_the_image_in_place(execute, case, target):
    s = check(execute, target, *FUSED[case])
    assert len(launches_of(s)) == 1 and not stored(s)
    assert ("cp.async" if target == "sm_80" else "tma im2col") in lowered_to(s)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("case, target", [(x, TARGETS[n % 4]) for n, x in enumerate(OTHERS)])
def test_other_kinds_are_on_the_tensor_cores(execute, case, target):
    assert any("mma" in name for name in lowered_to(check(execute, target, *OTHERS[case])))


def test_unaligned_channels_cost_a_copy_of_the_image_and_not_of_its_windows():
    s = by_rule(conv(8, 20, 16, "14x14"), target="sm_90a")
    assert stored(s) == ["X_packed", "W_packed"] and "tma im2col" in lowered_to(s)


PHASES = {
    "a tap fewer": ((3, 32, 16, (3, 5)), {"kernel": (3, 5), "stride": (2, 3), "padding": (1, 0)}),
    "no tap": ((2, 32, 16, (20,)), {"kernel": 2, "stride": 3, "padding": 0}),
    "one tap each": ((2, 32, 16, (3, 5)), {"kernel": 2, "stride": 2, "padding": 0}),
    "whole taps": ((2, 32, 16, (5, 4)), {"kernel": 4, "stride": 2, "padding": 1}),
}


@pytest.mark.first_case_quick
@pytest.mark.parametrize("case, target", list(zip(PHASES, TARGETS, strict=True)))
def test_a_transposed_one_neither_stores_nor_multiplies_the_zeros_between_pixels(execute, case, target):
    shape, options = PHASES[case]
    s = check(execute, target, shape, options | {"transposed": True, "epilogue": "bias+residual+relu"})
    assert not stored(s) and len(launches_of(s)) == 1
    assert [x.name for x in s.program.operations.values() if "w_phase" in (y.var.name for y in x.axes)]


@pytest.mark.parametrize("batch", [1, 2])
def test_the_stride_of_a_batch_of_one_fails_no_guard(batch):
    s = by_rule(conv("n", 64, 64, "4x6x8"), target="sm_100a")
    signature, (launch,) = s.program.signature, launches_of(s)
    values = signature.named({"n": batch})
    for tensor in (*signature.inputs, *signature.outputs):
        locate(values, tensor, dense_view(tensor, values, 4096))
    assert "the rows of Y are evenly spaced" in launch.guards.values()
    assert [words for guard, words in launch.guards.items() if not evaluate(guard, values)] == []


def check_infinity(execute, target):
    op = conv(1, 32, 16, "3x4", stride=2, padding=0, transposed=True)
    x, w = (np.ones_like(array) for array in inputs_for(op))
    x[0, 1, 1, 5] = np.inf
    expected = np.zeros((1, 7, 9, 16))
    for i, j in np.ndindex(3, 4):
        expected[0, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] += x[0, i, j].astype("float64").sum()
    np.testing.assert_array_equal(execute(by_rule(op, target=target), x, w).astype("float64"), expected)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("target", ["sm_90a", "sm_120a", "sm_80"])
def test_an_infinity_reaches_only_its_own_window_of_a_transposed_one(execute, target):
    check_infinity(execute, target)


@pytest.mark.slow_to_simulate
def test_an_infinity_reaches_only_its_own_window_in_tmem_too(execute_or_simulate):
    check_infinity(execute_or_simulate, "sm_100a")


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    "shape, options, copies",
    [
        ((2, 32, 32, (8, 8)), {"stride": 2}, 0),
        ((1, 32, 32, (8, 8)), {}, 0),
        ((2, 32, 32, (3, 4, 4)), {"kernel": (1, 3, 3), "stride": (2, 1, 1)}, 0),
        ((2, 32, 32, (8, 7)), {"kernel": (2, 3), "stride": 2, "padding": (0, 1)}, 0),
        ((1, 32, 32, (8, 8)), {"stride": 2, "layout": "nchw"}, 3),
        ((2, 64, 64, (6, 10)), {"stride": (1, 2), "groups": 2, "layout": "nchw"}, 3),
    ],
)
def test_the_gradient_of_the_image_stores_only_transposes(execute, shape, options, copies):
    s = check(execute, "sm_90a", shape, options, backward=True, wrt=["X"])
    assert len(stored(s)) == copies and "tma im2col" in lowered_to(s)


def test_groups_as_an_axis_of_the_result_have_the_same_gradient(execute):
    X, W = te.placeholder((2, 9, 64), "float16", "X"), te.placeholder((2, 32, 3, 32), "float16", "W")
    r, k = axis(3, "r"), axis(32)
    Y = te.compute((2, 4, 2, 32), lambda n, i, g, f: te.sum(X[n, 2 * i + r, g * 32 + k] * W[g, f, r, k], [r, k]), "Y")
    s = by_rule(op := ts.vjp(ts.Operator([X, W], [Y]), ["X"])[1], target="sm_90a")
    _, w, _, dy = widened(arrays := inputs_for(op))
    expected = np.zeros((2, 9, 64))
    for tap in range(3):
        expected[:, tap : tap + 7 : 2] += np.einsum("nigf,gfk->nigk", dy, w[:, :, tap]).reshape(2, 4, 64)
    assert_matches(execute(s, *arrays), expected)
    assert not stored(s)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_over_the_blocks_before_its_own_is_on_the_tensor_cores(execute, target):
    A, B = te.placeholder((3, 40, 32), "float16", "A"), te.placeholder((3, 24, 32), "float16", "B")

    def total(t, i, j):
        u, k = te.reduce_axis((0, t), "u"), axis(32)
        return te.sum(f32(A[u, i, k]) * f32(B[t - u, j, k]), [u, k])

    s = by_rule(op := ts.Operator([A, B], [te.compute((3, 40, 24), total, "C")]), target=target)
    a, b = widened(arrays := inputs_for(op))
    expected = np.stack([sum((a[u] @ b[t - u].T for u in range(t)), np.zeros((40, 24))) for t in range(3)])
    assert_matches(execute(s, *arrays), expected)
    assert any("mma" in name for name in lowered_to(s))


@pytest.mark.parametrize("options, more", [({"stride": 2, "transposed": True}, ["Y_permuted"]), ({"groups": 4}, [])])
def test_channels_first_with_a_small_batch_stores_only_transposes(options, more):
    s = by_rule(conv(2, 256, 256, "56x56", layout="nchw", **options), target="sm_90a")
    assert stored(s) == ["X_packed", "W_packed", *more] and "tma im2col" in lowered_to(s)


@pytest.mark.slow
@pytest.mark.parametrize("dilation", [1, 2])
def test_a_transposed_one_of_three_channels(execute, dilation):
    options = {"stride": 2, "padding": 1, "dilation": dilation, "transposed": True}
    assert launches_of(check(execute, "sm_90a", (1, 3, 16, (4, 5)), options))


@pytest.mark.slow
@pytest.mark.parametrize("case, target", [(x, TARGETS[n % 4]) for n, x in enumerate(FUSED | OTHERS)])
@pytest.mark.sampled(2)
def test_gradients(execute, case, target):
    shape, options = (FUSED | OTHERS)[case]
    check(execute, target, shape, options | {"epilogue": ""}, backward=True)


def test_both_gradients_are_implicit_gemms_and_the_weights_can_split_k():
    for name, choices, launches in (("X", {}, 1), ("W", {"parts": 11}, 2)):
        s = by_rule(ts.vjp(conv(128, 128, 128, "28x28"), [name])[1], chooser=choosing(**choices), target="sm_90a")
        assert len(launches_of(s)) == launches and "tma im2col" in lowered_to(s)
        assert build_quietly(s).report().workspace_bytes < 2**23


def test_the_gradient_of_channels_first_weights_is_stored_in_rows_and_then_transposed(execute):
    s = check(execute, "sm_90a", (2, 32, 64, (5, 4)), {"layout": "nchw"}, backward=True, wrt=["W"])
    assert [n.high for n in s.program.by_name["dW_permuted"].shape] == [64, 3, 3, 32]
    assert {"tma im2col", "tma store"} <= set(lowered_to(s))


def test_steps_of_split_k_beyond_the_last_pixel_load_whole_boxes_of_zeros(execute):
    s = check(execute, "sm_90a", (1, 16, 16, (17, 64)), {"kernel": (1, 3)}, choosing(parts=2), True, ["W"])
    assert "group" not in build_quietly(s).plan.variants[0].launches[0].source.replace("_group", "")


@pytest.mark.parametrize("wrt", [None, pytest.param(["W"], marks=pytest.mark.slow)])
def test_channels_first_keeps_its_loads_as_one_kernel_of_several(wrt):
    """The tuner declares each kernel anew, without the reasons for which its stages are stored."""
    op = conv(8, 64, 64, "14x14", stride=2, layout="nchw", transposed=not wrt)
    graph = Graph.of(ts.vjp(op, wrt)[1] if wrt else op, find_target("sm_90a"), None)
    assert any("tma im2col" in lowered_to(by_rule(kernel, target="sm_90a")) for kernel in graph.kernels)


@pytest.mark.slow
def test_a_stem_gathers_its_windows_with_all_three_consumers():
    kernel = ts.compile(conv(128, 3, 64, "224x224", kernel=7, stride=2), "h100")
    assert kernel.schedule.trace.choices["rows and warpgroups"] == (192, 3)
    assert kernel.report().workspace_bytes < 2**16


def from_topi(function, image, weights):
    X, W = te.placeholder(image, "float16", "X"), te.placeholder(weights, "float16", "W")
    return ts.Operator([X, W], [function(X, W, (2, 1), (1, 0, 1, 2), 1, "float32")])


def test_topi_gets_the_same_kernel(execute_or_simulate):
    s = by_rule(op := from_topi(topi.nn.conv2d_nhwc, (2, 7, 6, 64), (3, 2, 64, 32)), target="sm_100a")
    x, w = widened(arrays := inputs_for(op))
    assert "tma im2col" in lowered_to(s) and len(launches_of(s)) == 1
    assert_matches(execute_or_simulate(s, *arrays), direct(x, w))


def direct(x, w):
    x = np.pad(x, ((0, 0), (1, 1), (0, 2), (0, 0)))
    return np.einsum("nhwcyx,yxcf->nhwf", np.lib.stride_tricks.sliding_window_view(x, w.shape[:2], (1, 2))[:, ::2], w)


def test_a_padding_inside_the_sum_gets_the_same_kernel(execute):
    X, W = te.placeholder((2, 7, 6, 64), "float16", "X"), te.placeholder((3, 2, 64, 32), "float16", "W")
    y, x, k = axis(3, "y"), axis(2, "x"), axis(64)

    def total(n, h, w, f):
        row, column = 2 * h + y - 1, w + x
        element = te.if_then_else(te.all(row >= 0, row < 7, column < 6), f32(X[n, row, column, k]), 0.0)
        return te.sum(element * f32(W[y, x, k, f]), [y, x, k])

    s = by_rule(op := ts.Operator([X, W], [te.compute((2, 4, 7, 32), total, "Y")]), target="sm_90a")
    assert "tma im2col" in lowered_to(s) and not stored(s)
    assert_matches(execute(s, *(arrays := inputs_for(op))), direct(*widened(arrays)))


def test_channels_first_is_transposed_once_and_never_padded(execute):
    s = by_rule(op := from_topi(topi.nn.conv2d_nchw, (2, 64, 7, 6), (32, 64, 3, 2)))
    x, w = widened(arrays := inputs_for(op))
    assert [tuple(n.high for n in s.program.by_name[x].shape) for x in stored(s)] == [(2, 7, 6, 64), (32, 3, 2, 64)]
    assert_matches(execute(s, *arrays), direct(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)).transpose(0, 3, 1, 2))


def test_one_convolution_feeds_another(execute):
    X, W = te.placeholder((2, 7, 6, 32), "float16", "X"), te.placeholder((3, 2, 32, 32), "float16", "W")
    Y = topi.cast(topi.nn.relu(topi.nn.conv2d_nhwc(X, W, (2, 1), (1, 0, 1, 2), 1, "float32")), "float16")
    s = by_rule(op := ts.Operator([X, W], [topi.nn.conv2d_nhwc(Y, W, (2, 1), (1, 0, 1, 2), 1, "float32")]))
    x, w = widened(arrays := inputs_for(op))
    assert len(launches_of(s)) == 2 and len(stored(s)) == 1
    assert_matches(execute(s, *arrays), direct(np.maximum(direct(x, w), 0).astype("float16").astype("float64"), w))


def sampled(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2])
    size = tuple(
        rng.choice([4, 5, 8, 9] if rank == 3 else [5, 7, 8, 13, 16]) * (9 if rank == 1 else 1) for _ in range(rank)
    )
    options = {
        key: tuple(rng.choice(own) for _ in size) for key, own in (("kernel", [1, 2, 3, 3]), ("stride", [1, 1, 2]))
    }
    options |= {
        "padding": tuple(rng.choice([0, 1, 1, 2]) for _ in size),
        "dilation": rng.choice([1, 1, 1, 2][: 6 - rank]),
    }
    options |= {"groups": groups, "layout": rng.choice(["nhwc", "nhwc", "nchw"]), "dtype": rng.choice(["bf16", "fp16"])}
    options |= {"transposed": True, "padding": 0} if rng.random() < 0.15 else {}
    shape = rng.choice([1, 2, 3]), rng.choice([3, 8, 24, 32, 64]) * groups, rng.choice([8, 20, 32, 72]) * groups, size
    return rng, shape, options


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 5))
def test_sampled_shapes_and_choices(execute, seed):
    rng, shape, options = sampled(seed)
    target, backward = rng.choice(TARGETS), rng.random() < 0.3
    for _ in range(20):
        try:
            check(execute, target, shape, options, lambda name, own: rng.choice(own), backward)
            return
        except ts.ScheduleError:  # not every combination of choices fits
            continue
    check(execute, target, shape, options, None, backward)


def test_permute_keeps_the_meaning_and_refuses_a_wrong_order():
    s = ts.Schedule(op := conv(2, 4, 3, "5x4", dtype="float32"), "sm_90a")
    for order in ([0, 1, 2], [0, 1, 2, 2], [0.0, 1, 2, 3], "0123"):
        with pytest.raises(ts.ScheduleError, match="each of the 4 dimensions of P once"):
            s.permute("P", order)
    s.permute("P", [3, 0, 2, 1])
    assert s.permute("Y", (1, 0, 3, 2)).name == "Y_permuted"
    assert [n.high for n in s.program.by_name["P"].shape] == [3, 2, 4, 5]
    np.testing.assert_array_equal(ts.interpret(s, *(arrays := inputs_for(op))), ts.interpret(op, *arrays))


def test_flatten_keeps_the_meaning_and_refuses_mixed_axes():
    s = ts.Schedule(op := conv(2, 4, 3, "5x4", dtype="float32"), "sm_90a")
    with pytest.raises(ts.ScheduleError, match="all be dimensions of P, or all be reduced"):
        s.flatten(s.axes("P")[3:5])
    with pytest.raises(ts.ScheduleError, match="two or more different axes"):
        s.flatten([s.axes("P")[0]] * 2)
    s.flatten(s.axes("P")[:3:-1])
    s.flatten(s.axes("P")[2::-1])
    assert s.flatten(s.axes("Y")[1:]).name == "Y_flattened"
    np.testing.assert_array_equal(ts.interpret(s, *(arrays := inputs_for(op))), ts.interpret(op, *arrays))
    default_rule(s)
    assert str(ts.Schedule(op, "sm_90a").replay(s.trace.to_json())) == str(s)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"kernel": "3x3x3"}, "kernel must be one or 2 whole numbers"),
        ({"stride": 0}, "stride must be"),
        ({"groups": 3}, "must divide"),
        ({"layout": "hwcn"}, "'nhwc' or 'nchw'"),
        ({"kernel": 9, "padding": 0}, "leaves nothing"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ts.ArgumentError, match=words):
        conv(1, 8, 8, "4x4", **options)


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    "shape, options",
    [
        ((1, 8, 1, (5,)), {"dilation": 2, "dtype": "float16"}),
        ((2, 3, 1, (8, 8)), {"kernel": 2, "padding": 1}),
        ((1, 3, 16, (2, 5)), {"dilation": 2, "layout": "nchw"}),
        ((1, 32, 32, (5, 5, 6)), {"kernel": (3, 3, 2), "stride": (2, 3, 2), "padding": 0, "groups": 32}),
        ((1, 1, 16, (5, 2, 2)), {"stride": 2, "layout": "nchw"}),
        ((3, 8, 16, (1,)), {"kernel": 2, "stride": 3, "dilation": 2, "padding": 1, "dtype": "float32"}),
        (
            (3, 64, 128, (8,)),
            {"kernel": 2, "stride": 2, "padding": 0, "groups": 8, "layout": "nchw", "transposed": True},
        ),
    ],
)
def test_one_filter_or_hardly_an_image(execute, shape, options):
    check(execute, "sm_90a", shape, options, backward="transposed" not in options)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_gradients_whose_windows_im2col_cannot_fetch(execute, target):
    check(execute, target, (2, 6, 32, (1, 8)), {"groups": 2}, backward=True)
    check(execute, target, (1, 32, 32, (3, 50)), {"padding": (1, 140)}, backward=True)
