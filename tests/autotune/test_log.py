"""The tuning log: the index against the full reader, damage, other writers, and merging."""

import json
import os
import subprocess
import sys
import threading
import tracemalloc
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.checkout import ROOT
from tilesched.autotune.log import append, best_of, merge, of_workload, open_log, ranked, read_log, scan_log
from tilesched.errors import LogError, TileschedWarning

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes")

SHIPPED = ROOT / "benchmarks/tuning.jsonl"
GEMM, OTHER = (replace(record, final=None, profiles=None) for record in read_log(SHIPPED)[:2])


def line(record=GEMM, **fields):
    """The record in format 1, where each line holds its operator. `test_log_declarations.py` tests format 2."""
    inline = {"format": 1, "operator": record.operator.to_json()}
    return json.dumps(json.loads(record.to_line()) | inline | fields, separators=(",", ":")) + "\n"


def saved(path, *texts, encoding="utf-8"):
    path.write_bytes("".join(texts).encode(encoding))
    return path


def summary(r):
    return r.operator.key, r.target, r.status, r.device, r.seconds, r.final, r.time


def read(path, skipped=None):
    """The records, after checking that both readers find the same ones and warn of the lines `skipped`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        records, entries = read_log(path), scan_log(path)
    expected = [f"{path}: skipped what is not a valid tuning record, at line {skipped}."] * 2 if skipped else []
    assert [str(warning.message) for warning in caught] == expected
    assert all(warning.filename == __file__ for warning in caught)
    assert [*map(summary, entries)] == [*map(summary, records)]
    assert [entry.record() for entry in entries] == records
    return records


def times(records):
    return [record.seconds for record in records]


def test_the_shipped_log_opens_whole_and_every_field_is_written_as_it_was():
    lines = SHIPPED.read_text("utf-8").splitlines(keepends=True)
    old, records = [x for x in lines if x.startswith('{"format":1,')], read(SHIPPED)
    assert len(old) == 54 and [*map(line, records[: len(old)])] == old
    assert len(records) == sum('"trace":' in x for x in lines)


def test_a_scan_keeps_no_line_in_memory(tmp_path):
    kinds = [GEMM, replace(GEMM, device=None, seconds=None), replace(GEMM, status="wrong", error='"é"\n{"format":')]
    append(log := tmp_path / "log", [replace(record, profiles=[{"flops": 1.5}] * 200) for record in kinds] * 300)
    tracemalloc.start()
    entries, peak = scan_log(log), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(entries) == 900 and len({id(entry.operator) for entry in entries}) == 1
    assert peak < log.stat().st_size / 4


@pytest.mark.parametrize("profiles", [5, [5], [{"a": "1"}], [{"a": True}], [{"a": float("nan")}], [{"a": 10**400}]])
def test_profiles_are_optional(tmp_path, profiles):
    good = replace(GEMM, profiles=[{"flops": 2.5}, {}])
    assert [*json.loads(good.to_line())][-3:] == ["trace", "profiles", "operator"] and "profiles" not in line()
    assert read(saved(tmp_path / "log", line(good), line(profiles=profiles))) == [good, GEMM]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_resaved_log_reads_the_same_and_can_be_appended_to(tmp_path, encoding, ending):
    data = json.loads(line(seconds=2.0, device="é\u2028😀"))
    texts = [line(seconds=1.0).strip(), "", "notes", json.dumps(data, sort_keys=True, ensure_ascii=False), line()[:-1]]
    log = saved(tmp_path / "log", ending.join(texts), encoding=encoding)
    append(log, [OTHER])
    expected = [replace(GEMM, seconds=1.0), replace(GEMM, seconds=2.0, device=data["device"]), GEMM, OTHER]
    assert [*map(summary, read(log, "3"))] == [*map(summary, expected)]


def test_a_write_cut_at_any_byte_loses_only_its_line(tmp_path):
    first, both = (text.encode() for text in (line(), line() + line(seconds=1e-9)))
    for cut in [*range(len(first) + 3, len(both) - 4, 211), len(both) - 4]:
        (log := tmp_path / "log").write_bytes(both[:cut])
        append(log, [OTHER])
        assert read(log, "2") == [GEMM, OTHER]


def test_a_record_glued_to_a_torn_one_never_takes_its_time(tmp_path):
    torn = line(seconds=1e-9)
    for cut in [*range(1, len(torn) - 1, 97), len(torn) - 2]:
        assert read(saved(tmp_path / "log", line(), torn[:cut], line(OTHER)), "2") == [GEMM, OTHER]


def test_concatenated_logs_may_each_have_a_byte_order_mark(tmp_path):
    assert read(saved(tmp_path / "log", "\ufeff", line(), "\ufeff", line(OTHER))) == [GEMM, OTHER]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
def test_another_encoding_is_refused_and_left_alone(tmp_path, encoding):
    log, good = saved(tmp_path / "log", line().replace("H100", "é"), encoding=encoding), saved(tmp_path / "a", line())
    before = log.read_bytes()
    for use in (read_log, scan_log, open_log, lambda log: append(log, [OTHER]), lambda log: merge([good], log)):
        with pytest.raises(LogError, match=r"is not UTF-8 text .* Save it as UTF-8"):
            use(log)
    assert log.read_bytes() == before


def with_row(row):
    operator = GEMM.operator.to_json()
    return line(operator=operator | {"expressions": [row, *operator["expressions"][1:]]})


def with_depth(depth):
    operator = json.loads(line())["operator"]
    rows, stage = operator["expressions"], operator["stages"][0]
    factor = stage["value"]
    for _ in range(depth):
        rows.append(["call", "mul", [stage["value"], factor]])
        stage["value"] = len(rows) - 1
    return line(operator=operator)


ABSURD = {
    **{f"seconds {n!r:.9}": line(seconds=n) for n in (float("nan"), float("inf"), -1, 0, 10**400, "1", True, None)},
    **{f"{name} a list": line(**{name: [1]}) for name in "format operator target status device error".split()},
    **{f"{name} a number": line(**{name: 1}) for name in "trace final time versions".split()},
    "a failure's seconds": line(status="wrong", seconds="1"),
    "an infinite extent": with_row(["const", "index", float("inf")]),
    "a float extent": with_row(["const", "float32", "inf"]),
    "code": with_row(["call", "__import__", []]),
    "deep": "[" * 100_000 + "\n",
    "deep operator": line().replace('"operator":{', '"operator":{"a":' + "[" * 100_000),
    "deep expression": with_depth(2000),
    "an unknown tensor": line().replace('"load","float32","P"', '"load","float32","Z"'),
    "openings": '{"format":' * 100_000 + "\n",
    "digits": "9" * 100_000 + "\n",
    "trailing text": line().strip() + "]\n",
    "null": "null\n",
}


@pytest.mark.parametrize("name", sorted(ABSURD))
def test_an_absurd_line_is_skipped(tmp_path, name):
    assert read(saved(tmp_path / "log", line(), ABSURD[name], line(OTHER)), "2") == [GEMM, OTHER]


def test_the_warning_lists_only_the_first_skipped_lines(tmp_path):
    log = saved(tmp_path / "log", line(), "?\n" * 12, line(OTHER))
    assert read(log, "2, 3, 4, 5, 6, 7, 8, 9, 10, 11 and 2 more") == [GEMM, OTHER]


@pytest.mark.filterwarnings("ignore:.*skipped what")
@pytest.mark.parametrize("reader", [read_log, scan_log])
def test_refusals(tmp_path, reader):
    for text, message in [
        (line() + line(format=3), "line 2, has format 3"),
        ("notes", "other than a tuning log"),
        ('{"suite": "dense"}\n', "other than a tuning log"),
    ]:
        with pytest.raises(LogError, match=message):
            reader(saved(tmp_path / "log", text))
    with pytest.raises(LogError, match="cannot be read"):
        reader(tmp_path)
    assert all(reader(saved(tmp_path / "log", line()[:cut])) == [] for cut in (0, 1, 5, 500))


@pytest.mark.parametrize("trace", ["[[", '[["choose",[],{}],', '[["split",' + "[" * 200 + "]" * 200 + ",{}],"])
def test_the_next_best_replaces_a_malformed_record(tmp_path, trace):
    first = saved(tmp_path / "a", line(seconds=3.0), line(seconds=1.0).replace('"trace":[', f'"trace":{trace}'))
    second = saved(tmp_path / "b", line(seconds=2.0), line(OTHER), line(OTHER, seconds=1e-9, status="wrong"))
    with pytest.warns(TileschedWarning, match="a: skipped .* at line 2"):
        assert best_of([first, second]) == [replace(GEMM, seconds=2.0), OTHER]


def test_workloads_match_by_structure(tmp_path):
    renamed, maximum = line(seconds=1.0).replace('"A"', '"X"'), line(seconds=3.0).replace('"add"', '"max"')
    texts = [line(seconds=2.0), renamed, maximum, line(seconds=4.0, device="B"), line(seconds=5.0, target="sm_80")]
    log = saved(tmp_path / "log", *texts, line(OTHER, seconds=6.0))
    assert times(best_of([log])) == [1, 3, 4, 5, 6]
    assert times(ranked(of_workload(scan_log(log), GEMM.operator), "B")) == [4, 1, 2, 5]


def test_an_entry_outlives_a_change_of_folder_but_not_a_rewrite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (entry,) = scan_log(saved(Path("log"), line()))
    monkeypatch.chdir(ROOT)
    assert entry.record() == GEMM
    saved(tmp_path / "log", line(OTHER))
    with pytest.warns(TileschedWarning, match="at line 1"):
        assert entry.record() is None


@posix
def test_a_pipe_can_be_read_but_not_indexed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=saved, args=(pipe, line(), line(OTHER)), daemon=True).start()
    assert read_log(pipe) == [GEMM, OTHER]
    threading.Thread(target=saved, args=(pipe,), daemon=True).start()
    with pytest.raises(LogError, match="it is a pipe"):
        scan_log(pipe)


def test_merge_adds_what_is_lacking_and_keeps_unknown_fields(tmp_path):
    first = saved(tmp_path / "a", line(note={"format": "mine"}, profiles="new"), line(seconds=1.0))
    second = saved(tmp_path / "b", json.dumps(json.loads(line(seconds=1)), sort_keys=True), "\n", line(OTHER))
    output = tmp_path / "new/log"
    assert merge([first, second], output) == (3, 1)
    declaration, _, merged, *_ = map(json.loads, output.read_text().splitlines())
    assert merged["operator"] == declaration["digest"]
    assert merged | {"format": 1, "operator": declaration["operator"]} == json.loads(first.read_text().splitlines()[0])
    assert merge([second, first], output) == (0, 4)
    assert merge([first, second], first) == (1, 3)
    assert read(first) == read(output) == [GEMM, replace(GEMM, seconds=1.0), OTHER]


@pytest.mark.filterwarnings("ignore:.*skipped what")
def test_a_refused_merge_writes_nothing(tmp_path):
    good, notes = saved(tmp_path / "good", line()), saved(tmp_path / "notes", "notes")
    for bad in (notes, saved(tmp_path / "newer", line(format=3)), tmp_path / "missing"):
        with pytest.raises(LogError):
            merge([good, bad], tmp_path / "output")
    with pytest.raises(LogError, match="other than a tuning log"):
        merge([good], notes)
    assert not (tmp_path / "output").exists() and notes.read_text() == "notes"


WRITER = """
import sys, time
from dataclasses import replace
from tilesched.autotune.log import append, merge, read_log
from tilesched.autotune.log.writer import locked
log, source, name = sys.argv[1:]
(record,) = read_log(source)
print(flush=True)
input()
if name == "killed":
    with locked(log) as stream:
        print(record.to_line()[:1000], end="", file=stream, flush=True)
        print(flush=True)
        time.sleep(60)
merge([source], log)
for n in range(1, 101):
    append(log, [replace(record, device=name, seconds=n, error="x" * 9000)])
"""


def test_processes_append_at_once_after_one_is_killed_in_mid_write(tmp_path):
    log, source = tmp_path / "log", saved(tmp_path / "source", line())
    options = {"cwd": ROOT, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    killed, *writers = everyone = [
        subprocess.Popen([sys.executable, "-c", WRITER, log, source, name], **options) for name in ("killed", "a", "b")
    ]
    try:
        assert all(process.stdout.readline() for process in everyone)
        killed.stdin.write(b"\n")
        assert killed.stdout.readline()
        for writer in writers:
            writer.stdin.write(b"\n")
        with pytest.raises(subprocess.TimeoutExpired):
            writers[0].wait(0.3)
        assert log.stat().st_size == 1000
        killed.kill()
        assert [writer.wait(60) for writer in writers] == [0, 0]
    finally:
        for process in everyone:
            process.kill()
            process.communicate()
    records = read(log, "1")
    assert len(records) == 201 and log.read_text().count('"digest"') == 1
    assert all(times(r for r in records if r.device == name) == [*range(1, 101)] for name in "ab")


def test_a_file_system_without_locks_is_written_without(tmp_path, monkeypatch):
    monkeypatch.setattr("filelock.lock_descriptor", lambda _: os.close(-1))
    append(log := tmp_path / "log", [GEMM, OTHER])
    assert read(log) == [GEMM, OTHER]
