"""A model's kernels by their share of its time, each against its roofline and its untuned time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilesched.autotune.log import Record, Use
from tilesched.autotune.report.charts import duration
from tilesched.autotune.report.groups import Group, joined_names
from tilesched.autotune.report.page import counted, measured, note, predicted, table, text
from tilesched.autotune.report.roofline import Roofline, flop_rate, roofline

_MOST_OF_ROOFLINE = 1.3  # beyond the published peaks: the data let the kernel skip work, or the GPU is another one


@dataclass(frozen=True)
class _Kernel:
    name: str
    """Markup."""
    count: float
    group: Group | None

    @property
    def best(self) -> Record | None:
        return self.group.ranking[0] if self.group and self.group.ranking else None

    @property
    def seconds(self) -> float:
        """Of all its calls: measured in a GPU's table, and predicted in a table of predictions."""
        best = self.best
        return self.count * ((best and (best.seconds if best.device else best.predicted_seconds)) or 0)

    @cached_property
    def roofline(self) -> Roofline | None:
        return roofline(self.best) if self.best else None


def shares(groups: list[Group], uses: list[Use], sections: int) -> Iterator[str]:
    """A table for each GPU model, and one of predictions for a target on which none of them was measured.

    `uses` are the current ones. The first `sections` groups can be linked to, and no table has more rows than that.
    """
    places: dict[tuple[str, str | None], dict[str, Group]] = {}
    for group in groups:
        if group.first.device or not group.is_composed:
            places.setdefault((group.first.target, group.first.device or None), {})[group.workload] = group
    timed = {(group.first.target, group.workload) for group in groups if group.first.device}
    for (target, device), own in places.items():
        named: dict[str, list[Use]] = {}
        for use in (use for use in uses if use.target == target):
            named.setdefault(use.operator.workload_key, []).append(use)
        if named.keys().isdisjoint(own):
            named, kernels = {}, [_Kernel(group.name, 1, group) for group in own.values()]
        else:
            kernels = [
                _Kernel(joined_names(found), sum(x.count for x in found), own.get(key)) for key, found in named.items()
            ]
        if any(x.seconds for x in kernels) and (device or all((target, key) not in timed for key in named or own)):
            place = f"on {text(device, 80)}" if device else "predicted"
            kernels.sort(key=lambda kernel: -kernel.seconds)
            parts = [
                f"<h2>Where the time goes <small>{text(target, 40)}, {place}</small></h2>",
                f"<p>{_total(kernels, device)} {_left_out(kernels, own, named)}</p>",
                _table(kernels, device, sections),
                _legend(kernels, device, sections) if device else "",
            ]
            yield f'<div class="shares">{"".join(parts)}</div>'


def _total(kernels: list[_Kernel], device: str | None) -> str:
    timed = [kernel for kernel in kernels if kernel.seconds]
    total, calls = duration(sum(x.seconds for x in timed), 3), sum(x.count for x in timed)
    subject = f"{counted(calls, 'call')} of {counted(len(timed), 'kernel')}"
    if device:
        return f"{subject}: <b>{total}</b>, as the sum of times that were measured one kernel at a time."
    return f"{subject}: a predicted {total}. Nothing was measured, so the shares are the cost model's."


def _left_out(kernels: list[_Kernel], own: dict[str, Group], named: dict[str, list[Use]]) -> str:
    untimed = sum(not kernel.seconds and kernel.count > 0 for kernel in kernels)
    sentences = [f"That leaves out {counted(untimed, 'kernel')} without a time."] if untimed else []
    if not named and len(kernels) > 1:
        sentences.append("The log has no counts, so each workload counts once.")
    elif named and (others := len(own.keys() - named.keys())):
        sentences.append(f"The log has {counted(others, 'other workload')} that no current list names.")
    return " ".join(sentences)


def _table(kernels: list[_Kernel], device: str | None, sections: int) -> str:
    total, rows = sum(kernel.seconds for kernel in kernels), []
    for kernel in kernels[:sections]:
        group, best = kernel.group, kernel.best
        name = group.link(kernel.name, sections) if group else f"<b>{kernel.name}</b>"
        if group and not group.uses:  # an operator's own name may not tell it from the others
            name += f"<small>{group.signature}</small>"
        share = _bar(kernel.seconds / total, 1) if kernel.seconds else ""
        row = [name, share, f"{kernel.count:,.10g}"]
        if not (group and best):
            missing = '<span class="failed">none worked</span>' if group else "<span>not measured</span>"
            rows.append([*row, missing, "", ""])
        elif device:
            rows.append([*row, measured(best), _against_roofline(kernel.roofline, best), _untuned(group, best)])
        else:
            rows.append([*row, predicted(best)])
    columns = {"Kernel": "wide", "Share": "gauge", "Calls": "number", "Time of a call": "number"}
    rest = note(f"And {counted(len(kernels) - sections, 'smaller kernel')}.") if len(kernels) > sections else ""
    columns |= {"Of estimated roofline": "gauge"} if device else {}
    columns |= {"Untuned": "number"} if _has_untuned(kernels) else {}
    return table(columns, (row[: len(columns)] for row in rows)) + rest


def _has_untuned(kernels: list[_Kernel]) -> bool:
    return any(kernel.group and kernel.group.first_choice for kernel in kernels)


def _bar(value: float, digits: int) -> str:
    label = f"{value:,.{digits}%}" if value >= 10 ** -(digits + 2) else f"&lt;{10**-digits:g}%"
    return f'<span class="bar"><b>{label}</b><i><i style="width:{min(value, 1):.1%}"></i></i></span>'


def _against_roofline(limit: Roofline | None, best: Record) -> str:
    if not (limit and limit.seconds and best.seconds):
        return '<span class="absent">unknown</span>'
    if (share := limit.seconds / best.seconds) > _MOST_OF_ROOFLINE:
        return '<span class="absent">unknown</span><small>far above the estimate</small>'
    return f"{_bar(share, 0)}<small>{limit.bound}-bound</small>"


def _untuned(group: Group, best: Record) -> str:
    """Finalists run under sustained load, so a speedup compares two of one round, or else two single trials."""
    if (first := group.first_choice) is None:
        return '<span class="absent">not logged</span>'
    if not first.seconds:
        return f'<span class="failed">{text(first.status, 20)}</span>'
    if first.trace == best.trace:
        return f"{duration(best.seconds or first.seconds)}<small>still the best</small>"
    for final in (best.final, None):
        untuned, tuned = (
            next((r.seconds for r in group.ranking if r.final == final and r.trace == x.trace), None)
            for x in (first, best)
        )
        if untuned and tuned:
            kind = "finalists" if final else "trials"
            return f"{duration(untuned)}<small>{untuned / tuned:,.2f}\u00d7, as {kind}</small>"
    return f"{duration(first.seconds)}<small>{'finalist' if first.final else 'single trial'}</small>"


def _legend(kernels: list[_Kernel], device: str, sections: int) -> str:
    parts = [
        "<b>Untuned</b> is the measured time of the cost model's first choice: the schedule that it ranked first "
        "before the workload had any trial. Under it is the speedup from tuning, between two finalists of one round "
        "or two single trials."
        if _has_untuned(kernels)
        else "There are no untuned times, since the log marks no trial as the cost model's first choice."
    ]
    for spec in {kernel.roofline.device for kernel in kernels[:sections] if kernel.roofline}:
        parts.append(
            "<b>The roofline</b> is an estimate: the longer of the schedule's work on the tensor cores, and of reading "
            f"its inputs and writing its outputs once. It assumes that one {spec.name} sustains "
            f"{flop_rate(spec) / 1e12:,.0f} TFLOP/s in 16 bits and {spec.memory_bandwidth / 1e12:g} TB/s. Those are "
            "the cost model's figures, not the peaks, so a kernel can pass 100%. "
            "Lengths and masks that depend on the data count in full."
        )
        if spec.name.split()[0] not in device.split():
            parts.append('<span class="failed">These times are from another GPU, whose limits may differ.</span>')
    return note(" ".join(parts))
