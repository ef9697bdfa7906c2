"""The table's entries, and what each is told about its call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.graph.builder import Builder
from tilesched.autotune.backend.graph.indices import Shape
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute
from tilesched.frontend.expressions import rounded_to
from tilesched.ir.dtypes import INDEX, arithmetic_type, is_float, is_narrow
from tilesched.ir.evaluate import convert
from tilesched.ir.expr import Call, Const, Expr, cast, const, select
from tilesched.torch.shapes import dtype_name

Entry = TypeVar("Entry", bound=Callable[..., Any])
TABLE: dict[Any, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Entry], Entry]:
    """Enter a function for overloads such as "add.Tensor", "mm" or "prims::iota"."""

    def enter(function: Entry) -> Entry:
        for name in names:
            namespace, _, rest = name.rpartition("::")
            packet, _, overload = rest.partition(".")
            TABLE[getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")] = function
        return function

    return enter


@dataclass(frozen=True)
class Switches:
    """PyTorch's global settings at the time of capture."""

    matmul_tf32: bool
    convolution_tf32: bool
    deterministic: bool

    @classmethod
    def now(cls) -> "Switches":
        matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        tf32 = (x.fp32_precision == "tf32" for x in (matmul, convolution))
        return cls(next(tf32), next(tf32), torch.are_deterministic_algorithms_enabled())


@dataclass
class Context:
    builder: Builder
    node: torch.fx.Node
    switches: Switches
    is_exposed: bool
    """Whether PyTorch will see a result, which must then have the strides that it expects."""
    inline: Callable[[torch.fx.GraphModule, Sequence[Any]], Any]
    """Lowers a subgraph."""

    def example(self, n: int = 0) -> Any:
        """A result, as a fake tensor."""
        found = self.node.meta["val"]
        return found[n] if isinstance(found, tuple | list) else found

    @cached_property
    def shape(self) -> Shape:
        return self.builder.sizes.shape(self.example().shape)

    @cached_property
    def dtype(self) -> str:
        return dtype_name(self.example().dtype)

    @cached_property
    def order(self) -> list[int]:
        """The memory order that PyTorch expects of the first result."""
        return nodes.memory_order(self.example())

    def is_used(self, n: int) -> bool:
        return nodes.is_used(self.node, n)

    def compute(self, element: Callable[[list[Expr]], Expr]) -> Value:
        return compute(self.shape, self.dtype, element)


def rounded(dtype: str, e: Expr) -> Expr:
    """`e` converted to `dtype`, in the arithmetic type of that."""
    match e:
        case Const(value) if is_float(dtype):
            return const(float(convert(float(value), dtype)), arithmetic_type(dtype))
        case Const(value) if dtype == "bool":
            return const(bool(value), dtype)
        case Call("select", (condition, Const() as then, Const() as otherwise)):
            return select(condition, rounded(dtype, then), rounded(dtype, otherwise))
        case Call("cast", (source,)) if source.dtype == dtype:
            return e if e.dtype == arithmetic_type(dtype) else cast(arithmetic_type(dtype), source)
    if is_float(e.dtype) and dtype in ("uint8", "int8", "int16"):  # PyTorch wraps through a wide integer
        e = rounded_to("int64", e)
    return rounded_to(dtype, e)


def converted(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else Value(x.axes, rounded(dtype, x.expr), dtype)


def exact(x: Value) -> Value:
    """With a narrow float's rounding applied, for a reader whose result may jump with the last bit."""
    return Value(x.axes, rounded(x.dtype, x.expr), x.dtype) if is_narrow(x.dtype) else x


def number(n: Any, dtype: str) -> Expr:
    """A Python number, a size or a scalar in the arithmetic type of `dtype`, without rounding to that."""
    if isinstance(n, complex):
        raise Unsupported("it has a complex number")
    if isinstance(n, Expr):
        return rounded(dtype, n) if dtype == "bool" else cast(arithmetic_type(dtype), n)
    if arithmetic_type(dtype) == INDEX and isinstance(n, float) and not abs(n) < 2**63:
        raise Unsupported(f"{n} is no {dtype}")
    return const(n, arithmetic_type(dtype))


def dimension(d: int, rank: int) -> int:
    return d % max(rank, 1)
