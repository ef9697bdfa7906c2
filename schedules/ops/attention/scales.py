"""The scales of quantized queries, keys and values: one for a tensor, for each head, or for each block of tokens."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import te

from tilesched.errors import ArgumentError

Granularity = str | int | None


def granularity(scales: object) -> Granularity:
    """One of "tensor" and "head", the tokens in a block, or None."""
    if isinstance(scales, numbers.Integral) and not isinstance(scales, bool) and int(scales) > 0:
        return int(scales)
    if scales is None:
        return None
    if (name := str(scales).strip().lower()) not in ("tensor", "head", "token"):
        raise ArgumentError(f"scales must be tensor, head, token, or the number of tokens in a block; got {scales!r}.")
    return 1 if name == "token" else name


@dataclass(frozen=True)
class Scale:
    """What the stored elements of one operand are multiplied by."""

    tensor: Any
    by: str | int

    @classmethod
    def of(cls, name: str, by: str | int, entries: Any, heads: Any, tokens: Any) -> "Scale":
        shape = (entries, heads, (tokens + by - 1) // by) if isinstance(by, int) else (heads if by == "head" else 1,)
        return cls(te.placeholder(shape, "float32", f"{name}_scale"), by)

    def at(self, entry: Any, head: Any, token: Any) -> Any:
        if isinstance(self.by, int):
            return self.tensor[entry, head, token // self.by]
        return self.tensor[head if self.by == "head" else 0]

    def of_values(self, kv_head: Callable[[Any], Any]) -> dict[str, Any]:
        """The options of `weighted_values`. A block's scale goes into the weights, relative to its head's largest."""
        if not isinstance(self.by, int):
            return {"head_scale": lambda b, h: self.at(b, kv_head(h), 0)}
        (*heads, blocks), block = self.tensor.shape, self.by
        n = te.reduce_axis((0, blocks), "block")
        largest = te.compute(heads, lambda b, h: te.max(te.abs(self.tensor[b, h, n]), axis=n), "V_scale_largest")

        def share(b: Any, h: Any, n: Any) -> Any:
            return te.if_then_else(largest[b, h].equal(0), 0.0, self.tensor[b, h, n] / largest[b, h])

        shares = te.compute(self.tensor.shape, share, "V_scale_share")
        return {
            "head_scale": lambda b, h: largest[b, kv_head(h)],
            "key_scale": lambda b, h, j: shares[b, kv_head(h), j // block],
        }
