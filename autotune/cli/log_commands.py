"""The commands that read tuning logs: `log best`, `log merge` and `report`."""

from argparse import Namespace

from tilesched.autotune import log
from tilesched.autotune.cli.console import microseconds, say, show_table
from tilesched.autotune.report import write_report
from tilesched.errors import LogError


def best(args: Namespace) -> None:
    if not (records := log.best_of(args.logs)):
        raise LogError(f"There is no record of a working schedule in {', '.join(map(str, args.logs))}.")
    rows = []
    for record in records:
        outcome = [microseconds(record.seconds), f"measured on {record.device}"] if record.device else ["", "predicted"]
        rows.append([repr(record.operator), record.target, *outcome])
    show_table(["workload", "target", "time", "origin"], rows)
    if args.output:
        items: list[log.Record | log.Use] = [
            *log.current(x for path in args.logs for x in log.read_uses(path)),
            *records,
        ]
        log.append(args.output, [])
        present = {item.to_line() for item in log.read_all(args.output)}
        log.append(args.output, [item for item in items if item.to_line() not in present])


def merge(args: Namespace) -> None:
    added, duplicates = log.merge(args.logs, args.output)
    say(f"{args.output}: {added:,} added, {duplicates:,} left out as duplicates")


def report(args: Namespace) -> None:
    write_report(args.logs, args.output)
    say(f"report: {args.output}")
