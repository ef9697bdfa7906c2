"""The log behind the published figures still gives each workload a schedule that builds."""

from pathlib import Path

import pytest

import tilesched as ts
from tilesched.autotune.log import ranked, read_log
from tilesched.autotune.workloads import read_workloads
from tilesched.lower.passes import lower

FOLDER = Path(__file__).parent.parent / "benchmarks"


@pytest.mark.parametrize("workload", read_workloads(FOLDER / "workloads.csv"), ids=lambda workload: workload.name)
def test_the_logged_schedule_replays_and_lowers(workload):
    operator = workload.declare()
    best, *_ = ranked(record for record in read_log(FOLDER / "tuning.jsonl") if record.operator.key == operator.key)
    schedule = ts.Schedule(operator, best.target).replay(best.trace)
    assert best.origin == "measured"
    assert "wgmma" in {task.instruction for task in lower(schedule.program, schedule.target, "k")[-1].unit.tasks}
