"""What a model calls a workload, and how often it calls it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from tilesched.autotune.log.declarations import declaration_of, line_of
from tilesched.frontend.operator import Operator

_MOST_CALLS = 1e18


@dataclass(frozen=True)
class Use:
    operator: Operator
    name: str
    count: float
    target: str
    time: str
    """The uses of one workload list share it."""
    graph: str | None = None
    """Tells apart the graphs that `torch.compile` captured. Their counts add up."""

    def to_line(self) -> str:
        return line_of(vars(self), declaration_of(self.operator).digest)


def use_fields(data: dict[str, Any]) -> dict[str, Any]:
    """The validated fields of a use's JSON, except for its operator."""
    texts, count, graph = {name: data[name] for name in ("name", "target", "time")}, data["count"], data.get("graph")
    if not (
        all(isinstance(text, str) for text in texts.values())
        and isinstance(graph, str | None)
        and type(count) in (int, float)
        and 0 <= count < _MOST_CALLS
    ):
        raise ValueError("a field has the wrong type or value")
    return texts | {"count": float(count), "graph": graph}


def current(uses: Iterable[Use]) -> list[Use]:
    """The uses that no later list has replaced, by using the same name or the same workload. Copies count once."""

    def claims(use: Use) -> list[Hashable]:
        return [(use.target, use.graph, "name", use.name), (use.target, use.graph, use.operator.workload_key)]

    ordered = sorted({use.to_line(): use for use in uses}.values(), key=lambda use: use.time)
    latest = {claim: use.time for use in ordered for claim in claims(use)}
    return [use for use in ordered if all(latest[claim] == use.time for claim in claims(use))]
