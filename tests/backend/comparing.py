"""Run one OpInfo sample through a backend and in eager PyTorch, and compare the two."""

from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.backend.support import TOLERANCES, as_graph, assert_same_layout, copies_of, is_close, sharing, tensors_in

_ATTENTION_NOISE = 5e-5  # the absolute tolerance in float32 that its OpInfo asks for


class Call:
    """`function` on a sample, as a function of the sample's tensors, whose result is flat."""

    def __init__(self, function, sample):
        leaves, spec = tree_flatten(([sample.input, *sample.args], sample.kwargs))

        def through(own, *given):
            given = iter(given)
            arguments, keywords = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], spec)
            return tree_leaves(own(*arguments, **keywords))

        self.function, self.through, self.tensors = function, through, tensors_in(leaves)

    def __call__(self, *given):
        return self.through(self.function, *given)


@dataclass
class Outcome:
    inputs: list[Any]
    results: list[Any]
    gradients: list[Any]


def _seed(result):
    """Multiples of 1/8, which every dtype holds."""
    eighths = torch.randint(-16, 17, result.shape, generator=torch.Generator().manual_seed(0))
    return (eighths / 8).to(result.device, result.dtype)


def run(function, tensors, is_wide=False):
    """Both passes, on copies of `tensors`. With `is_wide`, floats are float64."""
    inputs = copies_of(tensors, is_wide)
    torch.manual_seed(0)
    results = list(function(*inputs))
    trained = [x for x in inputs if x.requires_grad]
    roots = [x for x in tensors_in(results) if x.requires_grad]
    gradients = (
        torch.autograd.grad(roots, trained, [*map(_seed, roots)], allow_unused=True) if roots and trained else ()
    )
    return Outcome(inputs, results, list(gradients))


def compiled(call, backend, is_dynamic):
    """`call` through AOTAutograd. Like Dynamo, this passes each symbol of a size or a stride as an argument."""
    examples = copies_of(call.tensors)
    if not is_dynamic:
        return backend(as_graph(call, len(examples)), examples)
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(x, static_shapes=False) for x in examples]
    numbers = [n for x in fakes for n in (*x.shape, *x.stride(), x.storage_offset()) if isinstance(n, torch.SymInt)]
    symbols = list({n.node.expr: n for n in numbers if n.node.expr.is_Symbol}.values())
    module = as_graph(lambda *given: call(*given[len(symbols) :]), len(symbols) + len(fakes))
    function = backend(module, [*symbols, *fakes])
    return lambda *given: function(*(n.node.hint for n in symbols), *given)


def _error(x, wide):
    return (x.detach().cpu() - wide).abs().nan_to_num(0, 0).max()


def _assert_values(found, expected, wide, fused, tolerance):
    """A float may be near eager's result or near that in float64, or no further from the latter than eager's is."""
    if expected.layout != torch.strided:
        found, expected, wide = found.to_dense(), expected.to_dense(), None
    if expected.is_complex():
        found, expected, wide = *(torch.view_as_real(x.resolve_conj()) for x in (found, expected)), None
    found, expected = found.detach().cpu(), expected.detach().cpu()
    if expected.dtype not in TOLERANCES:
        good = found == expected
    else:
        good = is_close(found, expected, tolerance := max(tolerance, TOLERANCES[expected.dtype]))
        if not good.all() and wide is not None and wide.shape == expected.shape:
            wide = wide.detach().cpu()
            allowed = _error(expected, wide)
            if torch.is_tensor(fused):
                allowed = max(allowed, 2 * _error(fused, wide), _ATTENTION_NOISE)
            good |= is_close(found, wide, tolerance) | ((found - wide).abs() <= allowed)
    assert good.all(), (
        f"values: {(~good).sum()} of {good.numel()} differ, such as {found[~good][0].item()} "
        f"for {expected[~good][0].item()}"
    )


def assert_same(found, expected, wide, fused=None, compares_values=True):
    """Values, dtypes, shapes, strides and aliasing, of results, inputs and gradients."""
    tolerance = max((TOLERANCES.get(x.dtype, 0) for x in expected.inputs), default=0)
    for kind in ("results", "inputs", "gradients"):
        own, wanted = getattr(found, kind), getattr(expected, kind)
        assert len(own) == len(wanted), f"{len(own)} {kind}, not {len(wanted)}"
        for n, (a, b) in enumerate(zip(own, wanted, strict=True)):
            try:
                if kind == "gradients" and (a is None or b is None):
                    assert not any(x.any() for x in (a, b) if x is not None), "only one is None"
                elif not torch.is_tensor(b):
                    assert a == b, f"{a}, not {b}"
                else:
                    is_laid_out = kind != "gradients" or b.layout != torch.strided  # autograd promises no strides
                    assert_same_layout(*(x if is_laid_out else x.contiguous() for x in (a, b)))
                    assert a.requires_grad == b.requires_grad, f"requires_grad is {a.requires_grad}"
                    if compares_values:
                        _assert_values(a, b, *(x and getattr(x, kind)[n] for x in (wide, fused)), tolerance)
            except AssertionError as error:
                raise AssertionError(f"{kind}[{n}]: {error}") from None
    own, wanted = (sharing(tensors_in([x.inputs, x.results])) for x in (found, expected))
    assert own == wanted, f"aliasing {own}, not {wanted}"
