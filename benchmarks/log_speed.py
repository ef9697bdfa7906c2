"""The CPU time of finding the best records in large tuning logs, made from `tuning.jsonl`. Needs no GPU."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tilesched.autotune.log import Record, append, best_of, of_workload, ranked, read_log, scan_log
from tilesched.frontend.operator import Operator

SOURCE = Path(__file__).with_name("tuning.jsonl")
LINES = (10_000, 100_000)
COPIES = 12
"""How many copies are made of each workload in `SOURCE`."""
TASKS = {"one": "the best record of one workload", "all": "the best of every workload"}


def workloads() -> list[Record]:
    """Each copy gets a longer first input, which makes it another workload, and profiles of a real size."""
    found = []
    for record in read_log(SOURCE):
        profiles = [{f"count_{n}": n * 1e6 / 7 for n in range(20)}] * (1 if record.operator.name == "gemm" else 3)
        for copy in range(COPIES):
            data = record.operator.to_json()
            shape, table = data["inputs"][0]["shape"], data["expressions"]
            table.append(["const", "index", table[shape[0]][2] + copy])
            shape[0] = len(table) - 1
            found.append(replace(record, operator=Operator.from_json(data), profiles=profiles))
    return found


def write(path: Path, records: list[Record], lines: int) -> None:
    rng = random.Random(0)
    path.unlink(missing_ok=True)
    append(
        path, (replace(records[n % len(records)], seconds=rng.uniform(1e-4, 1e-3), final=None) for n in range(lines))
    )


def once(task: str, path: str) -> float:
    with open(path, encoding="ascii") as stream:
        operator = Operator.from_json(json.loads(stream.readline())["operator"])
    start = time.process_time()
    found = best_of([path]) if task == "all" else ranked(of_workload(scan_log(path), operator))[0].record()
    assert found
    return time.process_time() - start


def main() -> None:
    records = workloads()
    print(f"{len({record.operator.key for record in records})} workloads; medians of 3 fresh processes")
    with tempfile.TemporaryDirectory() as folder:
        for lines in LINES:
            write(path := Path(folder, "tuning.jsonl"), records, lines)
            for task, title in TASKS.items():
                command = [sys.executable, "-m", "benchmarks.log_speed", task, str(path)]
                seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(3))
                print(f"{lines:>7,} lines, {path.stat().st_size / 1e6:3.0f} MB: {seconds:.2f} s for {title}")


if __name__ == "__main__" and sys.argv[1:]:
    print(once(*sys.argv[1:]))
elif __name__ == "__main__":
    main()
