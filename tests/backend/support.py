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
