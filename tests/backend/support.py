"""Backends that keep the programs they make, and comparisons with eager PyTorch."""

import warnings

import torch
from torch.utils._pytree import tree_leaves

from tilesched.autotune.backend.aten.table import Switches
from tilesched.autotune.backend.capture import capture
from tilesched.autotune.backend.executor import Executor
from tilesched.autotune.backend.ordering import program_of
from tilesched.autotune.backend.running import interpreting
from tilesched.errors import TileschedWarning

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-9}
"""Relative to an element, plus the same share of the typical element."""
_NOISE = 1e-5  # what is left where terms cancel: the absolute tolerance of torch.testing.assert_close


class Declared:
    """A backend that interprets the declarations, and so builds no kernel."""

    def __init__(self):
        self.programs = []

    def __call__(self, module, inputs):
        switches = Switches.now()
        return capture(module, inputs, lambda graph: self.executor(graph, switches))

    def executor(self, graph, switches):
        with warnings.catch_warnings():
            warnings.simplefilter("error", TileschedWarning)  # a fault in the backend would become a fallback
            self.programs.append(program := program_of(graph, switches, {}))
        return Executor(program, {x.kernel_name: self.function(x.operator) for x in program.launches})

    def function(self, operator):
        return interpreting(operator)

    @property
    def launches(self):
        return [x for program in self.programs for x in program.launches]

    @property
    def fallbacks(self):
        return [x for program in self.programs for x in program.fallbacks]


def as_graph(function, count):
    """What a backend takes in place of Dynamo's graph: one call of `function`, which returns a list."""

    def call(*arguments):
        return function(*arguments)

    graph = torch.fx.Graph()
    graph.output(graph.call_function(call, tuple(graph.placeholder(f"x{n}") for n in range(count))))
    return torch.fx.GraphModule({}, graph)


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def is_close(found, expected, tolerance):
    """For each element."""
    found, expected = (x.detach().cpu().double() for x in (found, expected))
    finite = expected[expected.isfinite()].abs()
    typical = finite.mean().item() if finite.numel() else 0
    return torch.isclose(found, expected, tolerance, tolerance * typical + min(tolerance, _NOISE), equal_nan=True)


def assert_same_layout(found, expected):
    assert (found.dtype, found.device) == (expected.dtype, expected.device), (
        f"dtype {found.dtype}, not {expected.dtype}"
    )
    assert found.shape == expected.shape, f"shape {tuple(found.shape)}, not {tuple(expected.shape)}"
    if expected.layout == torch.strided and expected.numel():
        triples = zip(found.stride(), expected.stride(), expected.shape, strict=True)
        assert all(a == b or n == 1 for a, b, n in triples), f"strides {found.stride()}, not {expected.stride()}"


def sharing(tensors):
    """For each tensor, the first that has its storage."""
    keys = [x.untyped_storage()._cdata if x.layout == torch.strided and x.numel() else id(x) for x in tensors]
    return [keys.index(key) for key in keys]


def assert_agrees(found, expected, tolerance=None):
    """Two trees of tensors and numbers have the same layouts and values."""
    for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not torch.is_tensor(b):
            assert a == b
            continue
        assert_same_layout(a, b)
        assert is_close(a, b, tolerance or TOLERANCES.get(b.dtype, 0)).all(), (a, b)


def copies_of(tensors, is_wide=False):
    """With the same strides, offsets and shared storages. With `is_wide`, floats are float64."""
    storages = {}

    def copy(x):
        if not torch.is_tensor(x) or x.layout != torch.strided:
            return x.detach().clone() if torch.is_tensor(x) else x
        if (key := (x.untyped_storage()._cdata, x.dtype)) not in storages:
            flat = x.detach().as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0).clone()
            storages[key] = flat.double() if is_wide and x.is_floating_point() else flat
        own = storages[key].new_empty(0).set_(storages[key].untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return own.requires_grad_(x.requires_grad)

    return list(map(copy, tensors))


def checked(function, *calls, backend=None, tolerance=None, **options):
    """Compile `function` as one graph, and compare each call with eager PyTorch under one seed. Returns the backend.

    That covers the results, the inputs afterwards, which of those share memory, and the gradients.
    """
    backend = backend or Declared()
    compiled = torch.compile(function, backend=backend, **{"fullgraph": True, "dynamic": False} | options)
    for arguments in calls:
        outcomes = []
        for form in (compiled, function):
            torch.manual_seed(0)
            results = form(*(inputs := copies_of(arguments)))
            trained = [x for x in tensors_in(inputs) if x.requires_grad]
            losses = [x.float().sin().sum() for x in tensors_in(results) if x.requires_grad]
            gradients = [x.contiguous() for x in torch.autograd.grad(losses, trained)] if losses and trained else []
            outcomes.append((results, inputs, gradients, sharing(tensors_in([inputs, results])), torch.rand(1)))
        assert_agrees(*outcomes, tolerance)
    return backend
