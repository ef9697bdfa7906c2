"""`write_report`: what tuning logs hold, as one self-contained HTML page."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence

from tilesched.autotune.files import PathLike, checked_path
from tilesched.autotune.log import Record, Use
from tilesched.autotune.report.charts import predictions, search_curve
from tilesched.autotune.report.groups import Group, read_groups
from tilesched.autotune.report.page import counted, details, measured, note, page, predicted, table, text
from tilesched.autotune.report.shares import shares
from tilesched.errors import LogError, TileschedError, TileschedWarning
from tilesched.schedule.schedule import Schedule

# Limits on the page's size and the time to write it. All sections share the budgets for chart marks and schedules.
_ROWS, _SECTIONS, _MARKS, _SCHEDULES = 2000, 500, 40_000, 600
_MARKS_EACH, _SCHEDULES_EACH, _MESSAGES_EACH, _STATUSES_EACH, _CHOICES_EACH = 500, 5, 4, 6, 24


def write_report(logs: Sequence[PathLike], output: PathLike) -> None:
    """Write the report of `logs`. It replaces `output`, unless that is one of `logs`."""
    paths = [logs] if isinstance(logs, str | os.PathLike) else list(logs)
    if not paths:
        raise LogError("A report needs at least one tuning log.")
    file = checked_path(output, "report")
    for path in paths:
        log = checked_path(path, "tuning log")
        if os.path.exists(file) and os.path.exists(log) and file.samefile(log):
            raise LogError(f"The report would overwrite the tuning log {path}. Name another file, such as report.html.")
    markup = _report(paths, *read_groups(paths))
    try:
        if not file.parent.exists():
            file.parent.mkdir(parents=True)
        file.write_text(markup, "utf-8")
    except OSError as error:
        raise LogError(f"The report {output} cannot be written: {error.strerror}.") from None


def _report(paths: Sequence[PathLike], groups: list[Group], uses: list[Use]) -> str:
    workloads = counted(len({group.workload for group in groups}), "workload")
    records = counted(sum(len(group.records) for group in groups), "record")
    names = ", ".join(os.path.basename(path) for path in paths)
    columns = {"Workload": "wide", "Target": "", "Best time": "number", "Trials": "number", "Failures": ""}
    parts = [
        f"<p>{workloads} in {records}, from {text(names, 400)}.</p>",
        *shares(groups, uses, _SECTIONS),
        "<h2>All workloads</h2>",
        table(columns | {"Origin": ""}, map(_summary, groups[:_ROWS]), "summary"),
    ]
    if any(record.final for group in groups for record in group.records):
        parts.append(
            note(
                "Finalists are the best trials, timed again against each other under sustained load, so their times "
                "differ from those of single trials. Where there are finalists, the last round gives the best time."
            )
        )
    if len(groups) > _SECTIONS:
        listed = f"the table lists the first {_ROWS:,}, and " if len(groups) > _ROWS else ""
        parts.append(note(f"Of {len(groups):,} entries, {listed}only the first {_SECTIONS} have a section."))
    shown = groups[:_SECTIONS]
    marks = min(_MARKS // len(shown), _MARKS_EACH)
    schedules = min(max(_SCHEDULES // len(shown), 1), _SCHEDULES_EACH)
    return page("Tuning report", [*parts, *(_section(group, marks, schedules) for group in shown)])


def _summary(group: Group) -> list[str]:
    if not group.ranking:
        best = '<span class="failed">none worked</span>'
    elif (record := group.ranking[0]).device:
        best = measured(record)
    else:
        best = f"{measured(record)}<small>{predicted(record)}</small>"
    statuses = Counter(record.status for record in group.failures).most_common(_STATUSES_EACH)
    failures = [f'<span class="failed">{count:,} {text(status, 20)}</span>' for status, count in statuses]
    others = len(group.failures) - sum(count for _, count in statuses)
    return [
        f"{group.link(group.name, _SECTIONS)}<small>{group.signature}</small>",
        text(group.first.target, 40),
        best,
        f"{len(group.trials):,}",
        ", ".join([*failures, f"{others:,} other"] if others else failures) or "0",
        f"measured<small>on {text(group.first.device, 80)}</small>" if group.first.device else "predicted",
    ]


def _section(group: Group, marks: int, schedules: int) -> str:
    first = group.first
    place = f"on {text(first.device, 80)}" if first.device else "predicted"
    parts = [
        f'<h2><a href="#top">Summary</a>{group.name} <small>{text(first.target, 40)}, {place}</small></h2>',
        note(group.signature),
        details("Declaration", str(first.operator)),
    ]
    if not group.ranking:
        parts.append('<p class="failed">No schedule worked.</p>')
    elif not first.device:
        parts.append("<p>Nothing was measured: the cost model chose, and the time is its prediction.</p>")
    elif len(group.records) > 1:
        parts.append(f'<div class="charts">{_charts(group, marks)}</div>')
    if group.ranking:
        parts.append(_schedules(group.ranking, schedules))
    if group.failures:
        parts.append(_failures(group.failures))
    return f'<section id="w{group.number}">{"".join(parts)}</section>'


def _charts(group: Group, marks: int) -> str:
    # Times from different rounds do not compare.
    finalists = [record for record in group.ranking if record.final and record.final == group.ranking[0].final]
    curve = search_curve([r.seconds for r in group.trials], [r.seconds for r in finalists if r.seconds], marks)
    single, compared = (
        [(r.predicted_seconds, r.seconds) for r in records if r.predicted_seconds and r.seconds]
        for records in (group.trials, finalists)
    )
    return curve + (predictions(single, compared, marks) if single or compared else "")


def _schedules(ranking: list[Record], most: int) -> str:
    best: list[Record] = []
    for record in ranking:
        if len(best) < most and all(record.trace != other.trace for other in best):
            best.append(record)
    rows = [
        [str(rank), measured(record), predicted(record), _choices(record, best[0]) + _python(record)]
        for rank, record in enumerate(best, 1)
    ]
    columns = {"Rank": "number", "Measured": "number", "Cost model": "number", "Choices": "wide"}
    plural = "s <small>(outlined choices differ from the best)</small>" if len(best) > 1 else ""
    return f"<h3>Best schedule{plural}</h3>{table(columns, rows)}"


def _choices(record: Record, best: Record) -> str:
    choices, winning = list(record.choices.items()), best.choices
    chips = [
        f'<span class="choice{" differs" if winning.get(name) != value else ""}">'
        f"{text(name, 60)} <b>{text(value, 60)}</b></span> "
        for name, value in choices[:_CHOICES_EACH]
    ]
    return "".join(chips) + ("…" if len(choices) > _CHOICES_EACH else "")


def _python(record: Record) -> str:
    try:
        with warnings.catch_warnings(action="ignore", category=TileschedWarning):
            code = str(Schedule(record.operator, record.target).replay(record.trace).trace)
    except TileschedError as error:
        return note(f"This schedule does not replay in this version of tilesched: {text(error, 300)}")
    return details("Python", code) if code else note("This schedule has no steps.")


def _failures(failures: list[Record]) -> str:
    """The commonest message of each status comes first, so that a flood of one kind hides no other."""
    counts = Counter((record.status, str(record.error or "")) for record in failures).most_common()
    leading = {entry[0][0]: entry for entry in reversed(counts)}
    shown = sorted(counts, key=lambda entry: leading[entry[0][0]] is not entry)[:_MESSAGES_EACH]
    rows = [
        [f"{count:,}", f'<span class="failed">{text(status, 20)}</span>', text(message, 400)]
        for (status, message), count in shown
    ]
    others = len(failures) - sum(count for _, count in shown)
    rest = note(f"And {counted(others, 'failure')} with other messages.") if others else ""
    return f"<h3>Failures</h3>{table({'Count': 'number', 'Status': '', 'Message': 'wide'}, rows)}{rest}"
