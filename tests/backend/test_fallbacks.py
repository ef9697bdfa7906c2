"""What PyTorch runs between kernels, and PyTorch's global switches."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.backend.support import Declared, assert_agrees, checked
from tilesched.autotune.backend import ordering
from tilesched.autotune.backend.aten import TABLE
from tilesched.autotune.backend.aten.table import Switches
from tilesched.autotune.backend.executor import Executor
from tilesched.autotune.backend.program import Fallback
from tilesched.autotune.backend.running import interpreting
from tilesched.errors import ArgumentError, TileschedWarning

aten = torch.ops.aten


@torch.library.custom_op("tilesched_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return (x + torch.rand_like(x)).t().contiguous().t()


@torch.library.custom_op("tilesched_tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("tilesched_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(torch.empty_like)
noisy.register_fake(torch.empty_like)  # which promises other strides than it gives
noisy.register_autograd(lambda _, seed: seed)


def test_random_numbers_are_those_of_eager_pytorch():
    def function(x, w):
        late = F.dropout((x @ w).sin() @ w, 0.5)
        early, chosen = torch.randn(4, 4), torch.bernoulli(torch.full_like(x, 0.3))
        return late + early, chosen * torch.rand_like(x), torch.randint(9, (3,)) + 1, torch.empty(5).uniform_().exp()

    x, w = torch.randn(2, 4, 4)
    backend = checked(function, (x, w), (x.requires_grad_(), w))
    assert {x.reason for x in backend.fallbacks} == {"it draws random numbers"}


def test_custom_operators_keep_their_order_and_may_mutate_or_misstate_strides():
    def function(x, w, state):
        late, early = noisy(x @ w), noisy(x)
        double(state)
        double(inner := state + 1)
        return inner + late.sin(), x * early.cos()

    x, w, state = torch.randn(3, 4, 4)
    backend = checked(function, (x, w, state), (x.requires_grad_(), w, state))
    assert Fallback("tilesched_tests.noisy.default", "the table has no entry for it") in backend.fallbacks


def test_a_custom_operator_that_misstates_its_shape_is_an_error():
    with pytest.raises(ArgumentError, match=r"positives.default gave the shape \[2\], and \[3\]"):
        torch.compile(lambda x: positives(x).sum(), backend=Declared())(torch.tensor([1.0, -1.0, 2.0]))


def test_the_gradient_of_a_fill_counts_each_position_once():
    value = torch.tensor(2.0, requires_grad=True)
    arguments = torch.randn(3, 10)[:, ::2], torch.tensor([0, 4, 2, 4]), value
    checked(lambda x, i, v: x.index_fill(1, i, v), arguments, fullgraph=False)


def test_a_condition_is_left_to_pytorch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y @ y, [x * 2]) + 1

    x = torch.rand(3, 3)
    assert [x.target for x in checked(function, [x], [-x]).fallbacks] == ["cond"]


def test_checkpointing_computes_again_with_the_same_random_numbers():
    def function(x, w):
        return checkpoint(lambda y: F.dropout((y @ w).tanh(), 0.5) @ w, x.sin(), use_reentrant=False)

    forward, _ = checked(function, [torch.randn(4, 4, requires_grad=True) for _ in range(2)]).programs
    assert not {"mm", "tanh"} & {str(x) for x in forward.outputs}


def test_autocast_outside_and_inside_the_graph():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 3))

    def function(x):
        y = model(x)
        with torch.autocast("cpu", enabled=False):
            return y, x @ x.t(), F.mse_loss(y.float(), x[:, :3])

    with torch.autocast("cpu", torch.bfloat16):
        backend = checked(function, [torch.randn(5, 8, requires_grad=True)], tolerance=4e-2)
    assert backend.fallbacks == []
    assert "bfloat16" in {x.dtype for launch in backend.launches for x in launch.operator.signature.inputs}


def test_the_switches_for_tf32_and_determinism_reach_the_operators():
    def switches():
        backend.programs.clear()
        compiled(torch.randn(4, 4), torch.randn(1, 2, 5, 5), torch.randn(2, 2, 3, 3))
        return {
            x.operator.name: (x.operator.signature.tf32, x.operator.signature.deterministic) for x in backend.launches
        }

    compiled = torch.compile(lambda a, x, w: (a @ a, F.conv2d(x, w)), backend=(backend := Declared()))
    first = switches()
    assert first["mm"] == (False, False) and (True, False) in first.values()
    try:
        torch.set_float32_matmul_precision("high")
        assert switches()["mm"] == (True, False)
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(True)
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert set(switches().values()) == {(False, True)}
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)


def test_a_scalar_on_the_cpu_is_an_argument_of_the_kernel():
    """The meta device stands in for a GPU, and the operator is then interpreted on data of its own."""

    def function(x, scale, count, flag):
        return [torch.where(flag, x * scale + (count + 1), x)]

    x, scalars = torch.randn(5), [torch.tensor(0.3, dtype=torch.float64), torch.tensor(4), torch.tensor(True)]
    graph = make_fx(function, tracing_mode="fake")(x.to("meta"), *scalars)
    program = ordering.program_of(graph, Switches.now(), {})
    (launch,) = program.launches
    assert program.fallbacks == [Fallback("aten.add.Tensor", "a tensor is on cpu")] and len(launch.inputs) == 1
    run = Executor(program, {launch.kernel_name: lambda _, *rest: interpreting(launch.operator)("cpu", *rest)})
    assert_agrees(run([x, *scalars]), function(x, *scalars))


@pytest.mark.parametrize("part", ["entry", "declaration"])
def test_a_fault_in_the_backend_costs_only_the_calls_that_it_touches(monkeypatch, part):
    def declare(builder, stages, *rest, real=ordering.declare):
        return 1 / 0 if any(x.title == "mm" for x in stages) else real(builder, stages, *rest)

    if part == "entry":
        monkeypatch.setitem(TABLE, aten.mm.default, lambda *_: 1 / 0)
    else:
        monkeypatch.setattr(ordering, "declare", declare)
    graph = make_fx(function := lambda x: [x.sin() @ x], tracing_mode="fake")(x := torch.randn(4, 4))
    with pytest.warns(TileschedWarning, match="PyTorch runs .*mm.* ZeroDivisionError"):
        program = ordering.program_of(graph, Switches.now(), {})
    (launch,) = program.launches
    assert [x.target for x in program.fallbacks] == ["aten.mm.default"]
    assert_agrees(Executor(program, {launch.kernel_name: interpreting(launch.operator)})([x]), function(x))
