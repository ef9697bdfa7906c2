"""A side's errors against the model in float32, and their ratios to eager's."""

import math
from typing import Any

Errors = dict[str, dict[str, tuple[float, float]]]
"""For "outputs" and "gradients", each tensor's root-mean-square and largest error."""


def distances(found: Any, right: Any) -> tuple[float, float]:
    """The errors relative to the root mean square of `right` and to its largest element. A NaN makes them infinite."""
    if found is None or found.shape != right.shape:
        return math.inf, math.inf
    gap = found.float() - right
    rms, largest = float(gap.norm()), float(gap.abs().max())
    if not largest:
        return 0.0, 0.0
    return _ratio(rms, float(right.norm())), _ratio(largest, float(right.abs().max()))


def _ratio(x: float, y: float) -> float:
    if x == y == 0:
        return 1.0
    return x / y if y and math.isfinite(x) and math.isfinite(y) else math.inf


def summary(errors: Errors, eager: Errors | None) -> dict[str, dict[str, Any]]:
    """Each figure is that of the worst tensor, so that a large one cannot hide a small one that is wrong."""
    groups: dict[str, dict[str, Any]] = {group: {} for group in errors}
    for group, tensors in errors.items():
        for place, measure in enumerate(("rms", "largest")):
            groups[group][measure] = max(pair[place] for pair in tensors.values())
            if eager:
                ratio, name = max((_ratio(x[place], eager[group][name][place]), name) for name, x in tensors.items())
                groups[group] |= {f"{measure}_ratio": ratio, f"{measure}_worst": name}
    return groups
