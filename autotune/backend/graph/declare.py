"""Some stages of a captured graph as an `Operator`, in names that do not depend on their place in the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilesched.autotune.backend.graph.builder import Builder, Stage
from tilesched.autotune.backend.graph.indices import dense_strides, is_size
from tilesched.autotune.backend.graph.regroup import regrouped
from tilesched.autotune.backend.graph.views import View
from tilesched.frontend.operator import Operator
from tilesched.frontend.stages import Definition, assemble, whole_axis
from tilesched.ir.expr import Call, Expr, Load, Var
from tilesched.ir.program import Axis
from tilesched.ir.rewrite import rewrite, rewrite_loads, substitute
from tilesched.ir.signature import Tensor
from tilesched.ir.text import unique

_MOST_TITLES = 3


@dataclass(frozen=True)
class Declared:
    operator: Operator
    inputs: tuple[View, ...]
    outputs: tuple[str, ...]
    """The stage of each output."""
    variables: dict[Var, Expr]
    """What each of the operator's variables stands for."""
    updated: dict[str, str]
    """The outputs that are written in place, each with its buffer."""


def declare(
    builder: Builder,
    stages: Sequence[Stage],
    outputs: Sequence[str],
    deterministic: bool,
    updates: Mapping[str, str] | None = None,
) -> Declared:
    """`updates` has the dense buffers that outputs may overwrite."""
    naming, stages = _Naming(builder), regrouped(builder, stages)
    definitions = {stage.name: naming.define(stage) for stage in stages}
    in_place, updated = [], {}
    for stage in (x for x in stages if updates and x.name in updates):
        view = View(buffer := (updates or {})[stage.name], stage.shape, dense_strides(stage.shape))
        if all(x.shape == view.shape and x.is_dense for x in naming.inputs if x.buffer == buffer):
            view = next((x for x in naming.inputs if x.buffer == buffer), view)
            in_place.append((naming.stages[stage.name], naming.input(view, stage.dtype).name))
            updated[stage.name] = buffer
    program = assemble(
        list(naming.inputs.values()),
        [definitions[name].tensor for name in outputs],
        list(definitions.values()),
        any(stage.tf32 for stage in stages),
        deterministic,
        tuple(in_place),
    )
    titles = list(dict.fromkeys(stage.title for stage in sorted(stages, key=lambda x: not x.anchors)))
    operator = Operator._of(program, "_".join(titles[:_MOST_TITLES]))
    variables = {new: old for old, new in naming.variables.items() if new in program.signature.variables}
    return Declared(operator, tuple(naming.inputs), tuple(outputs), variables, updated)


class _Naming:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.inputs: dict[View, Tensor] = {}
        self.stages: dict[str, str] = {}
        self.variables: dict[Expr, Var] = {}

    def input(self, view: View, dtype: str) -> Tensor:
        if view not in self.inputs:
            self.inputs[view] = Tensor(f"x{len(self.inputs)}", tuple(map(self.with_variables, view.shape)), dtype)
        return self.inputs[view]

    def with_variables(self, e: Expr) -> Expr:
        """A product of sizes becomes one variable, as a declaration would have it."""

        def product(x: Expr) -> Expr | None:
            is_product = isinstance(x, Call) and x.op == "mul" and x.dtype == "index" and is_size(x)
            return self.builder.sizes.variable_for(x) if is_product else None

        def renamed(x: Expr) -> Expr | None:
            if not isinstance(x, Var) or x.kind not in ("size", "scalar"):
                return None
            new = Var(f"{x.kind}{len(self.variables)}", x.kind, x.dtype, x.least, x.greatest)
            return self.variables.setdefault(x, new)

        is_static = all(var.kind not in ("size", "scalar") for var in e.variables)
        return e if is_static else rewrite(rewrite(e, product), renamed)

    def define(self, stage: Stage) -> Definition:
        known, axes = dict[Var, Expr](), list[Axis]()

        def named(load: Load) -> Load:
            name = self.stages.get(load.buffer) or self.input(self.builder.views[load], load.dtype).name
            return Load(name, load.indices, load.dtype)

        def converted(e: Expr) -> Expr:
            return rewrite_loads(self.with_variables(substitute(e, known)), named)

        for n, old in enumerate(stage.axes):
            name = f"k{n}" if old.reduced else f"d{n}"
            axes.append(whole_axis(name, converted(old.start), converted(old.size), old.reduced))
            known[old.var] = axes[-1].var
        value = converted(stage.value)
        self.stages[stage.name] = name = unique(stage.title, set(self.stages.values()))
        tensor = Tensor(name, tuple(x.size for x in axes if not x.reduced), stage.dtype)
        return Definition(tensor, tuple(axes), value, stage.combiner, stage.declared)
