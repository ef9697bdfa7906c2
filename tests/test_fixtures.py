"""Files of each format, which every later version must open. Never write them anew: add others beside them."""

import base64
import json

import pytest

import tilesched as ts
from tests.support.checkout import BUNDLE, FIXTURES, LOG
from tilesched.autotune.log import read_log, read_uses

pytestmark = pytest.mark.filterwarnings("error::tilesched.TileschedWarning")
LOG_2 = FIXTURES / "format2.jsonl"
each_log = pytest.mark.parametrize("log", [LOG, LOG_2], ids=["format 1", "format 2"])


@each_log
def test_the_log_opens_whole(log):
    assert [(r.operator.name, r.target, r.origin) for r in read_log(log)] == [
        ("gemm", "sm_90a", "measured"),
        ("attention", "sm_90a", "measured"),
        ("gemm", "sm_100f", "predicted"),
    ]


def test_format_2_has_uses_and_first_choices():
    assert [(use.operator.name, use.name, use.count, use.target, use.graph) for use in read_uses(LOG_2)] == [
        ("gemm", "proj", 32, "sm_90a", None),
        ("attention", "attention", 1, "sm_90a", "0123456789ab"),
    ]
    assert [record.first_choice for record in read_log(LOG_2)] == [True, False, False]


@each_log
@pytest.mark.parametrize("number", range(3))
def test_a_record_replays_and_builds(log, number):
    record = read_log(log)[number]
    kernel = ts.compile(record.operator, record.target, log)
    assert kernel.origin == record.origin and kernel.schedule.trace.choices == record.choices
    assert {"sm_90a": "wgmma", "sm_100f": "tcgen05.mma"}[record.target] in kernel.ptx


def test_the_bundle_opens_whole_and_its_schedules_replay():
    bundle = ts.load(BUNDLE)
    assert [(e.name, e.target, e.variants) for e in bundle.entries] == [
        ("proj", "sm_90a", (("", "measured"), ("", "plain"))),
        ("proj", "sm_100f", (("", "predicted"), ("", "plain"))),
        *(("double", target, (("m=16", "manual"), ("m=4096", "manual"))) for target in ("sm_90a", "sm_100f")),
    ]
    for kernel in map(bundle.kernel, bundle.entries):
        operator = ts.Operator.from_json(kernel.declaration)
        assert operator.signature == kernel.plan.signature and kernel.plan.target in str(kernel.report())
        for variant in kernel.plan.variants:
            ts.Schedule(operator, kernel.plan.target).replay(json.loads(variant.trace))
            assert all(base64.b64decode(launch.cubin).startswith(b"\x7fELF") for launch in variant.launches)
