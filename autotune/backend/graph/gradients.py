"""Differentiate a table entry with `vjp`, and put the stages of either pass into the captured graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilesched.autodiff.graph import definitions
from tilesched.autodiff.vjp import vjp
from tilesched.autotune.backend.graph.builder import Builder, only_load, widened
from tilesched.autotune.backend.graph.declare import declare
from tilesched.autotune.backend.graph.indices import axis, substituted
from tilesched.autotune.backend.graph.values import Unsupported, Value
from tilesched.autotune.backend.graph.views import View
from tilesched.errors import TileschedError
from tilesched.frontend.expressions import stored_as
from tilesched.frontend.operator import Operator
from tilesched.ir.expr import Expr, Load, Var
from tilesched.ir.program import Axis
from tilesched.ir.rewrite import rewrite_loads

Element = Callable[[Sequence[Expr]], Expr]


class Differentiated:
    """Both passes of `function`, which makes rigid stages and returns some of them.

    It is traced on stand-ins for `arguments`, whose dimensions lie in memory as `orders` has them. So do the gradients.
    """

    def __init__(
        self,
        builder: Builder,
        function: Callable[..., Sequence[Value]],
        arguments: Sequence[Value],
        orders: Sequence[Sequence[int]],
        wrt: Sequence[int],
        deterministic: bool = True,
    ) -> None:
        self.builder, self._orders = builder, [orders[n] for n in wrt]
        first = len(builder.stages)
        buffers = [f"argument{first}_{n}" for n in range(len(arguments))]
        builder.levels.update(dict.fromkeys(buffers, 0))
        self._results = function(*map(self._stand_in, buffers, arguments, orders))
        outputs = [builder.sources(x.expr)[0] for x in self._results]
        declared = declare(builder, list(builder.stages.values())[first:], outputs, deterministic)
        given = {name: x.permuted(order).at for name, x, order in zip(buffers, arguments, orders, strict=True)}
        pairs = list(zip(declared.inputs, declared.operator.signature.inputs, strict=True))
        self._variables = declared.variables
        self._known = {t.name: given.get(view.buffer) or partial(self._element, view, t.dtype) for view, t in pairs}
        names = {view.buffer: tensor.name for view, tensor in pairs}
        try:
            self._forward, self._backward = vjp(declared.operator, [names[buffers[n]] for n in wrt])
        except TileschedError as error:
            raise Unsupported(str(error)) from None

    def _stand_in(self, buffer: str, like: Value, order: Sequence[int]) -> Value:
        laid = like.permuted(order)
        return replace(like, expr=widened(self.builder.views.dense(buffer, laid.axes, laid.shape, like.dtype)))

    def _element(self, view: View, dtype: str, indices: Sequence[Expr]) -> Expr:
        return self.builder.views.load(view.buffer, list(zip(indices, view.shape, view.strides, strict=True)), dtype)

    def forward(self) -> tuple[list[Value], dict[str, Value]]:
        """The function's results, and what is saved, by name."""
        found, count = self._spliced(self._forward, self._known), len(self._results)
        names = [tensor.name for tensor in self._forward.signature.outputs]
        results = [_inverse(found[name], self._order_of(x)) for name, x in zip(names, self._results, strict=False)]
        return results, {name: found[name] for name in names[count:]}

    def backward(
        self, seeds: Sequence[Value], results: Sequence[Value | None] = (), saved: Mapping[str, Value] | None = None
    ) -> list[Value]:
        """The gradients. Whatever else of the forward pass it needs than `results` and `saved`, it computes again."""
        known = self._known | {name: x.at for name, x in self._spliced(self._forward, self._known).items()}
        known |= {name: x.at for name, x in (saved or {}).items() if name in known}
        signature = self._backward.signature
        for tensors, values in ((self._forward.signature.outputs, results), (signature.inputs[-len(seeds) :], seeds)):
            for tensor, value, like in zip(tensors, values, self._results, strict=False):
                if value:
                    known[tensor.name] = value.permuted(self._order_of(like)).at
        found = self._spliced(self._backward, known)
        return [_inverse(found[t.name], order) for t, order in zip(signature.outputs, self._orders, strict=True)]

    @staticmethod
    def _order_of(result: Value) -> list[int]:
        load = only_load(result.expr)
        assert load
        return [result.axes.index(index) for index in load.indices]

    def _spliced(self, operator: Operator, inputs: Mapping[str, Element]) -> dict[str, Value]:
        known, found, builder = dict(inputs), dict[str, Value](), self.builder

        def bound(load: Load) -> Expr:
            e = known[load.buffer](load.indices)
            return e if e.dtype == load.dtype else stored_as(load.dtype, e)

        for old in definitions(operator.program):
            renamed, axes = dict[Var, Expr](self._variables), list[Axis]()
            for x in old.axes:
                start, size = (rewrite_loads(substituted(e, renamed), bound) for e in (x.start, x.size))
                is_whole = not start.variables and start.low == 0 and all(v.kind == "size" for v in size.variables)
                renamed[x.var] = var = axis(size) if is_whole else x.var
                axes.append(Axis(var, start, size, (start + size,), x.reduced))
            value = rewrite_loads(substituted(old.value, renamed), bound)
            stage = builder.add(axes, value, old.tensor.dtype, old.combiner, declared=old.declared)
            known[old.tensor.name] = partial(builder.views.dense, stage.name, shape=stage.shape, dtype=stage.dtype)
            spatial = tuple(x.var for x in axes if not x.reduced)
            found[old.tensor.name] = Value(spatial, builder.element(stage, spatial), old.declared or stage.dtype)
        return {tensor.name: found[tensor.name] for tensor in operator.signature.outputs}


def _inverse(value: Value, order: Sequence[int]) -> Value:
    return value.permuted([list(order).index(d) for d in range(len(order))])
