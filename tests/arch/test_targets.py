"""The targets' family rules, and the catalogue against the assembler."""

import re

import pytest

import tilesched as ts
from tests.support import build_quietly, by_rule, evidence, instructions
from tests.support.checkout import ROOT, python
from tests.support.probes import PROBES, source_of
from tilesched.arch.catalogue import CATALOGUE
from tilesched.arch.evidence import recorded, weakest
from tilesched.arch.features import FEATURES
from tilesched.arch.target import TARGETS, find_target, target_of
from tilesched.autotune.log import read_log
from tilesched.codegen import nvrtc
from tilesched.runtime.architecture import architecture
from tilesched.schedules import attention, gemm

NEEDS = {name: entry.requirement for name, entry in CATALOGUE.items()}
NEEDS |= {feature: feature for feature in FEATURES if feature not in NEEDS.values()}
UNSEEN_BY_THE_ASSEMBLER = {name: "tcgen05" for name in CATALOGUE if re.search(r" k\d+$", name)}  # bits of a descriptor
UNSEEN_BY_THE_ASSEMBLER["oversized memory"] = "tcgen05"  # it takes any count of columns
UNSEEN_BY_THE_ASSEMBLER["multicast"] = "tma"  # elsewhere it is only advised against


def known(target):
    if not nvrtc.knows(target := find_target(target)):
        pytest.skip(f"NVRTC {nvrtc.version()} does not know {target}")
    return target


def assembles(name, target):
    try:
        nvrtc.assemble(source_of(name), target.name)
    except ts.CompileError as error:
        assert re.search(
            "not supported on .target|requires .target|not supported for|Illegal modifier .*collector::b", str(error)
        ), error
        return False
    return True


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_the_assembler_agrees_with_the_catalogue(target):
    assert PROBES.keys() == NEEDS.keys() and known("sm_107a")  # an older assembler has never heard of some
    claimed = {name for name, need in NEEDS.items() if target.supports(UNSEEN_BY_THE_ASSEMBLER.get(name, need))}
    assert {name for name in NEEDS if assembles(name, known(target))} == claimed
    evidence.note("assembled", f"NVRTC {nvrtc.version()}", target, (x for x in CATALOGUE if target.supports(NEEDS[x])))


def test_the_evidence_covers_the_catalogue_and_no_more():
    offered = {(name, target.name) for name in CATALOGUE for target in TARGETS if target.supports(NEEDS[name])}
    assert {(name, target) for name, targets in recorded().items() for target in targets} == offered


@pytest.mark.parametrize(
    ("name", "real"), [("h100", "sm_90a"), ("B200", "sm_100a"), (" b300", "sm_103a"), ("RTX 4090", "sm_89")]
)
def test_gpu_names(name, real):
    assert find_target(name).name == real


@pytest.mark.parametrize(
    ("target", "loads", "compiles", "neither"),
    [
        ("sm_100a", [(10, 0)], [], [(10, 3), (9, 0), (12, 0)]),
        ("sm_100f", [(10, 0), (10, 3), (10, 7)], [], [(11, 0), (12, 0)]),
        ("sm_103f", [(10, 3), (10, 7)], [], [(10, 0)]),
        ("sm_86", [(8, 6), (8, 9)], [(9, 0), (12, 0)], [(8, 0)]),
    ],
)
def test_where_kernels_run(target, loads, compiles, neither):
    devices = loads + compiles + neither
    assert [x for x in devices if architecture(target).loads_on(x)] == loads
    assert [x for x in devices if architecture(target).runs_on(x)] == loads + compiles


def test_a_gpu_gets_its_own_target_or_its_family_s():
    found = [target_of(capability, "").name for capability in ((9, 0), (10, 3), (8, 7), (10, 5), (13, 0))]
    assert found == ["sm_90a", "sm_103a", "sm_86", "sm_103f", "sm_110"]
    with pytest.raises(ts.TargetError, match=r"T4, compute capability 7\.5"):
        target_of((7, 5), "T4")


def tiled(dtype, target):
    s = ts.Schedule(gemm(128, 64, 64, dtype), target)
    s.compute_at("P", s.split(s.axes("C")[0], 128)[0])
    for name in "AB":
        s.cache_read(name, "shared")
    return s


@pytest.mark.filterwarnings("ignore:Plain sm_103")
@pytest.mark.parametrize(
    ("target", "dtype", "instead", "words"),
    [
        ("sm_120a", "bfloat16", "mma.sync f16", "sm_120a has no instruction 'tcgen05'.*sm_100a"),
        ("sm_103", "bfloat16", "mma.sync f16", "sm_103 has no instruction 'tcgen05'.*sm_103a"),
        ("sm_103a", "int8", "mma.sync i8", r"sm_103a has no tcgen05.mma i8 \(that is for sm_100a and sm_110a\)"),
    ],
)
def test_a_newer_target_that_lacks_a_feature(target, dtype, instead, words):
    assert instead in instructions(by_rule(gemm(128, 64, 64, dtype), target=target))
    with pytest.raises(ts.ScheduleError, match=words):
        tiled(dtype, target).tensorize("P", "tcgen05")


def test_a_plain_target_points_to_the_one_with_tcgen05():
    with pytest.warns(ts.TileschedWarning, match="sm_103a has it"):
        ts.Schedule(gemm(8, 8, 8), "sm_103")


def test_only_two_targets_multiply_96_at_a_time():
    assert [target.name for target in TARGETS if target.supports("tcgen05 k96")] == ["sm_103a", "sm_107a"]


def test_an_old_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0")
    with pytest.raises(ts.TargetError, match=r"sm_107a needs NVRTC 13\.4.*this is 13\.0.*nvidia-cuda-nvrtc>=13\.4"):
        ts.compile(gemm(8, 8, 8), "rubin")


@pytest.mark.parametrize("target", ["sm_86", "sm_107f", "sm_120a"])
@pytest.mark.slow
def test_the_same_declarations_build_without_spills(target):
    """`python -m benchmarks.every_target` does this for all workloads and targets."""
    for operator in (gemm(4096, 4096, 4096, epilogue="bias"), attention(2, 8, 4096, 64, causal=True)):
        report = build_quietly(by_rule(operator, target=known(target))).report()
        assert len(report.launches) == 1 and not report.warnings


def test_logs_and_reports_name_the_real_target_and_claim_no_hardware(tmp_path):
    result = ts.tune(gemm(128, 16, 32), "b200", 0, log := tmp_path / "log.jsonl")
    assert [(record.target, record.seconds, record.origin) for record in read_log(log)] == [
        ("sm_100a", None, "predicted")
    ]
    assert "for sm_100a" in str(report := result.kernel.report())
    assert weakest(report.launches[0].instructions, "sm_100a") in str(report)


def test_evidence_is_that_of_the_least_checked_instruction(monkeypatch):
    levels = {"a": {"assembled": ""}, "s": {"assembled": "", "simulated": ""}, "e": {"executed": "H100"}}
    monkeypatch.setattr("tilesched.arch.evidence.recorded", lambda: {name: {"t": x} for name, x in levels.items()})
    assert [weakest(names, "t") for names in ("e", "es", "esa", "ex")] == [
        "executed on H100",
        "simulated and assembled, not run on hardware",
        "assembled, not run on hardware",
        "not checked",
    ]


def test_the_command_prints_the_catalogue(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    everything, one = (python("-m", "tilesched", "targets", *x, cwd=ROOT, path=ROOT) for x in ([], ["b300"]))
    assert all(name in everything for name in (*CATALOGUE, *FEATURES, *(target.name for target in TARGETS)))
    assert "mxfp4 k96" in one and "tcgen05.mma i8" not in one and "sm_90a " not in one.split("feature")[0]


def test_every_target_is_documented():
    text = (ROOT / "docs/targets.md").read_text("utf-8")
    assert [target.name for target in TARGETS if f"`{target.name}`" not in text] == []
