"""Seeded slices of `python -m tests.backend.opinfo`, and faults that its comparison must catch."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.backend.comparing import Call, assert_same, compiled, run
from tests.backend.support import Declared
from tests.support.checkout import ROOT, python
from tilesched.autotune.backend.aten import TABLE

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ("--count 40 --samples 1", 60),
        pytest.param("--count 100 --samples 2 --seed 1", 300, marks=pytest.mark.slow),
        pytest.param("--count 25 --samples 1 --seed 2 --run emulator", 30, marks=pytest.mark.slow),
    ],
)
def test_samples_agree_with_eager_pytorch(options, least):
    """In a process of its own, since importing the OpInfos freezes PyTorch's global flags."""
    pytest.importorskip("expecttest")
    report = python("-m", "tests.backend.opinfo", *options.split(), cwd=ROOT, path=ROOT)
    assert int(re.findall(r"(\d+) samples pass", report)[0]) >= least and " 0 failures" in report


def check(function, traced):
    sample = SimpleNamespace(input=torch.randn(3, 4, requires_grad=True), args=(), kwargs={})
    call, other = Call(function, sample), Call(traced, sample)
    found = run(compiled(other, Declared(), is_dynamic=False), call.tensors)
    assert_same(found, run(call, call.tensors), run(call, call.tensors, is_wide=True))


@pytest.mark.parametrize(("wrong", "words"), [(aten.sin.default, "results.*values"), (aten.cos.default, "gradients")])
def test_a_wrong_entry_is_caught_in_either_pass(monkeypatch, wrong, words):
    check(torch.sin, torch.sin)
    monkeypatch.setitem(TABLE, wrong, TABLE[aten.tanh.default])
    with pytest.raises(AssertionError, match=words):
        check(torch.sin, torch.sin)


@pytest.mark.parametrize(
    ("traced", "words"),
    [
        (lambda x: x * 1.0001, "values"),
        (lambda x: x.double(), "dtype"),
        (lambda x: x[None] + 0, "shape"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: x.view(3, 4), "aliasing"),
    ],
)
def test_a_result_that_differs_in_any_way_is_caught(traced, words):
    with pytest.raises(AssertionError, match=words):
        check(torch.clone, traced)
