"""Checking and measuring on the GPU, with faults planted in the generated code."""

import base64
import re
from dataclasses import replace

import pytest
from tvm import te

import tilesched as ts
from tests.support import RULE_TARGET
from tilesched.autotune.log import read_log
from tilesched.autotune.measure.runner import Problem, Runner
from tilesched.autotune.validate.reference import roundoff
from tilesched.codegen import nvrtc
from tilesched.schedules import default_rule, gemm

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def kernel():
    X = te.placeholder((1024, 1024), "float32", "X")
    return ts.build(ts.Schedule(ts.Operator([X], [te.compute(X.shape, lambda i, j: X[i, j] * 2, "Y")])))


def planted(kernel, statement):
    """`kernel` with a statement put at the start of its CUDA."""
    (variant,) = kernel.plan.variants
    (launch,) = variant.launches
    source = re.sub(r"(__global__.*\{\n)", lambda found: f"{found[1]}{statement}\n", launch.source)
    cubin = base64.b64encode(nvrtc.assemble(source, RULE_TARGET).cubin).decode()
    plan = replace(kernel.plan, variants=(replace(variant, launches=(replace(launch, cubin=cubin),)),))
    return ts.Kernel(plan, kernel.schedule)


def test_check_finds_one_missing_row_and_blames_the_generated_code(kernel):
    assert ts.check(kernel).evidence == "executed"
    with pytest.raises(ts.CheckError, match=r"Y\[700, 0\] is nan.*generated code is at fault"):
        ts.check(planted(kernel, "if (blockIdx.x == 700) return;"))


def test_bad_candidates_are_recorded_and_later_trials_are_unaffected(kernel):
    problem, inner = Problem(kernel.schedule.operator, RULE_TARGET, {}), roundoff(kernel.schedule.program)
    faults = [
        ("if (blockIdx.x < 512) return;", "wrong"),
        ("if (blockIdx.x >= 512) return;", "wrong"),  # together with the one before, it writes everything
        ("*(volatile int*)8 = 1;", "crashed"),
        ("", "ok"),
        ("while (clock64() != -1) {}", "timeout"),
        ("", "ok"),
    ]
    with Runner(deadline=4) as runner:
        outcomes = [runner.trial(problem, planted(kernel, statement).plan, inner) for statement, _ in faults]
    assert [outcome.status for outcome in outcomes] == [status for _, status in faults]


def test_a_run_with_every_kind_of_fault_ends_with_the_right_winner(kernel, tmp_path):
    slow = "for (long long end = clock64() + 40000; clock64() < end;) {}"
    faults = {
        "hangs": "while (clock64() != -1) {}",
        "illegal": "*(volatile int*)8 = 1;",
        "fast but wrong": "if (blockIdx.x > 0) return;",
        "slow": slow,
        "winner": "",
        "slower": slow * 2,
    }

    def rule(s):
        s.choose("fault", list(faults))
        s.replay(kernel.schedule.trace.to_json())

    class Faulty(Runner):
        killed = False

        def build(self, schedule):
            self.builders.build(schedule)
            plan = planted(kernel, faults[fault := schedule.trace.choices["fault"]]).plan
            if fault == "winner":
                self.winner = plan
            return plan

        def _on_device(self, problem, deadline, function, *arguments):
            if arguments[0] is getattr(self, "winner", None) and not self.killed:
                self._prepare(problem)
                self.killed = True
                for worker in (self._measurer, *self.builders._workers):
                    if worker.is_running:
                        worker._process.kill()
            return super()._on_device(problem, deadline, function, *arguments)

    with Faulty(deadline=4) as runner:
        result = ts.tune(kernel.schedule.operator, RULE_TARGET, 16, tmp_path / "log", rule, runner=runner)
    statuses = {record.choices["fault"]: record.status for record in read_log(tmp_path / "log")}
    assert [statuses[fault] for fault in faults] == ["timeout", "crashed", "wrong", "ok", "ok", "ok"]
    assert runner.killed and result.best.choices["fault"] == "winner" and result.best.final


def test_tune_then_compile_from_the_log(tmp_path):
    log, operator = tmp_path / "log.jsonl", gemm("m", 512, 256, epilogue="bias+gelu")
    result = ts.tune(operator, trials=4, log=log, sizes={"m": 300})
    assert [record.status for record in read_log(log) if not record.final] == ["ok"] * 4
    kernel = ts.compile(operator, log=log)
    assert (kernel.origin, kernel.ptx) == ("measured", result.kernel.ptx)
    assert ts.check(kernel, sizes={"m": [1, 777]}).evidence == "executed"
    assert ts.benchmark(kernel, sizes={"m": 300}) == pytest.approx(result.best.seconds, rel=0.9)


def test_a_kernel_for_an_earlier_architecture_is_tuned_and_timed_from_its_ptx():
    result = ts.tune(gemm(512, 512, 256), "sm_80", trials=2, log=None)
    assert result.kernel.origin == "measured" and 1e-6 < ts.benchmark(result.kernel) < 1e-3


def test_benchmark_grows_with_the_work():
    default_rule(schedule := ts.Schedule(gemm("m", 2048, 2048)))
    kernel = ts.build(schedule)
    assert 2 < ts.benchmark(kernel, sizes={"m": 16384}) / ts.benchmark(kernel, sizes={"m": 4096}) < 8
