"""Fast-path checks for a call that differs from an earlier one only in sizes, strides and addresses, as in decoding.

These checks only accept. Any call that needs an error, a copy or a warning is left to the slow path.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilesched.ir.dtypes import is_packed
from tilesched.ir.expr import Var
from tilesched.ir.signature import Values
from tilesched.runtime.arrays import View
from tilesched.runtime.binding import by_nearness, locate, overlaps_itself
from tilesched.runtime.formulas import formulas
from tilesched.runtime.launch import Function
from tilesched.runtime.memory import dense_strides
from tilesched.runtime.plan import Plan, Variant

Extents = tuple[int, ...]


class Checked(NamedTuple):
    """A call that has passed all checks."""

    variant: Variant
    views: Sequence[View]
    """Of the inputs, the outputs and the workspaces."""
    values: Values
    functions: Sequence[Function]
    device: int


class Resizer:
    """Serves one kernel's calls that agree in dtypes, ranks, device, named values and whether they give `out=`."""

    def __init__(self, plan: Plan, named: Collection[str]) -> None:
        signature, self._plan = plan.signature, plan
        self._sources = {
            extent: (n, d)
            for n, tensor in enumerate(signature.inputs)
            for d, extent in enumerate(tensor.shape)
            if isinstance(extent, Var) and extent.name not in named
        }
        self._applies = all(v in self._sources or v.name in named for v in signature.variables)
        """No variable needs solving for, as `n` does where the only extent is `n + 1`."""
        self._templates: dict[int, _Template] = {}
        self._values: Values = {}

    def remember(self, call: Checked) -> None:
        signature = self._plan.signature
        tensors = (*signature.inputs, *signature.outputs, *call.variant.workspaces)
        if self._applies and not any(is_packed(tensor.dtype) for tensor in tensors):
            self._values = {variable: call.values[variable] for variable in signature.variables}
            self._templates[id(call.variant)] = _Template(self._plan, call)

    def resized(self, shapes: Sequence[Extents], strides: Sequence[Extents]) -> Checked | None:
        """Check a call with these shapes and strides of the caller's tensors; None if it needs the slow path.

        The result has an earlier call's addresses. Whoever patches them checks alignment and overlap.
        """
        if not self._templates:
            return None
        sizes = {variable: shapes[n][d] for variable, (n, d) in self._sources.items()}
        for variable, size in sizes.items():
            if not variable.least <= size <= variable.greatest:
                return None
        template = self._templates.get(id(by_nearness(self._plan, self._values | sizes)[0]))
        return template.resized(shapes, strides, sizes) if template else None


class _Template:
    """A checked call of one variant, from which calls at other sizes are derived."""

    def __init__(self, plan: Plan, call: Checked) -> None:
        signature, self.call = plan.signature, call
        self.inputs = len(signature.inputs)
        self.updated = {self.inputs + output: source for output, source in signature.updated.items()}
        self.tensors = (*signature.inputs, *signature.outputs, *call.variant.workspaces)
        self.shapes = [formulas(tensor.shape) for tensor in self.tensors]
        self.conditions = formulas([condition for condition, _ in (*signature.requirements, *call.variant.guards)])

    def resized(self, shapes: Sequence[Extents], strides: Sequence[Extents], sizes: Values) -> Checked | None:
        values, views = self.call.values | sizes, [*self.call.views]
        for n, before in enumerate(views):
            shape, is_given = tuple(map(int, self.shapes[n](values))), n < len(shapes)
            if is_given and shape != shapes[n]:
                return None
            own = strides[n] if is_given else strides[self.updated[n]] if n in self.updated else None
            if shape == before.shape and own in (None, before.strides):
                continue
            view = views[n] = View(before.pointer, shape, own or dense_strides(shape), before.dtype)
            if min(shape) < 1 or (own and n >= self.inputs and overlaps_itself(view)):
                return None
            locate(values, self.tensors[n], view)
        if not all(self.conditions(values)):
            return None
        return Checked(self.call.variant, views, values, self.call.functions, self.call.device)
