"""Format 2 declares an operator once, and its records must outlive whatever happens to that line."""

import json
import warnings
from dataclasses import replace
from itertools import permutations

import pytest

from tests.support.checkout import LOG
from tilesched.autotune.log import append, merge, read_log, scan_log
from tilesched.errors import TileschedWarning

pytestmark = pytest.mark.filterwarnings("error::tilesched.TileschedWarning")
GEMM, ATTENTION, _ = OLD = read_log(LOG)


def trials(*seconds, of=GEMM):
    return [replace(of, seconds=float(n)) for n in seconds]


def lines_of(path, records):
    append(path, records)
    return path.read_text().splitlines(keepends=True)


def read(path, *warned):
    """The records, after checking that both readers find the same ones, and give just the warnings `warned`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        records, entries = read_log(path), scan_log(path)
    assert all(words in str(x.message) and x.filename == __file__ for words, x in zip(warned * 2, caught, strict=True))
    assert [entry.record() for entry in entries] == records
    return records


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def test_an_operator_is_declared_once(log):
    records = [*trials(1), *trials(2, of=ATTENTION), *trials(3), *trials(4, of=ATTENTION)]
    for record in records:
        append(log, [record])
    gemm, first, attention, *others = map(json.loads, log.read_text().splitlines())
    assert [x["operator"] for x in (first, *others)] == [gemm["digest"], attention["digest"]] * 2
    assert gemm["operator"] == json.loads(LOG.read_text().splitlines()[0])["operator"] and read(log) == records


def test_appending_leaves_a_log_of_format_1_as_it_was(log):
    log.write_bytes(LOG.read_bytes())
    append(log, trials(1, 2))
    assert log.read_bytes().startswith(LOG.read_bytes()) and read(log) == OLD + trials(1, 2)


def test_the_order_of_lines_and_of_their_fields_does_not_matter(log):
    for order in permutations(map(json.loads, lines_of(log, trials(1, 2)))):
        log.write_text("".join(json.dumps(dict(reversed(x.items()))) + "\r\n" for x in order), "utf-8-sig")
        assert read(log) == trials(*(x["seconds"] for x in order if "trace" in x))


@pytest.mark.parametrize("fate", ["truncated", "rotated", "replaced", "overwritten in place"])
def test_a_writer_declares_again_what_the_log_has_lost(log, tmp_path, fate):
    for record in trials(1, 2):
        append(log, [record])
    kept, text = [], log.read_text()
    if fate == "rotated":
        assert read(log.rename(tmp_path / "log.1")) == trials(1, 2)
    elif fate == "replaced":
        append(tmp_path / "other", kept := [ATTENTION])
        (tmp_path / "other").replace(log)
    elif fate == "truncated":
        log.write_text("")
    else:
        log.write_text(" " * text.index("\n") + text[text.index("\n") :])
        kept = trials(1, 2)
    append(log, trials(3))
    assert read(log) == kept + trials(3)


def test_a_writer_killed_within_a_declaration_harms_no_other_record(log, tmp_path):
    declaration, _ = lines_of(log, trials(1))
    other = "".join(lines_of(tmp_path / "other", trials(2)))
    for cut in [1, *range(10, len(declaration) - 2, 37), len(declaration) - 2]:
        log.write_text(declaration[:cut])
        append(log, trials(2))
        assert read(log, "at line 1.") == trials(2)
        log.write_text(declaration[:cut] + other)
        assert read(log, "at line 1.") == trials(2)


@pytest.mark.parametrize("end", [None, -1], ids=["whole", "without their last newlines"])
def test_logs_are_joined_in_any_order(log, tmp_path, end):
    parts = [trials(1, 2), [*trials(3, of=ATTENTION), *trials(4)]]
    texts = ["".join(lines_of(tmp_path / str(n), part)) for n, part in enumerate(parts)]
    for order in permutations(zip([*texts, LOG.read_text()], [*parts, OLD], strict=True)):
        log.write_text("".join(text[:end] for text, _ in order))
        assert read(log) == [record for _, part in order for record in part]


def test_an_edited_declaration_is_not_taken_for_the_one_that_was_measured(log):
    log.write_text("".join(lines_of(log, trials(1, 2))).replace('"add"', '"max"'))
    assert read(log, "record, at line 1.", "lacks the operator of line 2, 3,") == []
    append(log, trials(3))
    assert read(log, "record, at line 1.") == trials(1, 2, 3)


def test_merging_keeps_records_without_an_operator_and_restores_them(log, tmp_path):
    *head, last = lines_of(log, trials(1, 2))
    log.write_text("".join(head))
    (tail := tmp_path / "tail").write_text(last)
    with pytest.warns(TileschedWarning, match="lacks the operator of line 1,"):
        assert merge([tail], output := tmp_path / "output") == (1, 0)
        assert output.read_text() == last
        assert merge([tail, log], output) == (1, 1)
    assert read(output) == trials(2, 1)


def test_merging_converts_format_1_and_knows_its_copies(log):
    assert merge([LOG], log) == (3, 0) and merge([LOG], log) == (0, 3)
    assert read(log) == OLD and {json.loads(text)["format"] for text in log.read_text().splitlines()} == {2}


def test_an_entry_is_not_served_by_the_record_of_another_operator(log):
    declaration, record = lines_of(log, [GEMM])
    (entry,) = scan_log(log)
    log.write_text(declaration + record.replace(json.loads(declaration)["digest"], "0" * 20))
    with pytest.warns(TileschedWarning, match="at line 2"):
        assert entry.record() is None
