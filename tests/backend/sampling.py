"""Choose an OpInfo's samples, try each, and count the outcomes."""

import importlib
import itertools
import random
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from unittest import mock

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._subclasses.fake_tensor import DynamicOutputShapeException

from tests.backend import exclusions
from tests.backend.comparing import Call, assert_same, compiled, run
from tests.backend.runners import RUNNERS
from tests.backend.support import tensors_in
from tilesched.autotune.backend.aten import TABLE

DTYPES = ("float32", "bfloat16", "int64", "bool")
_FORMS = ("contiguous", "non-contiguous", "symbolic", "in place")
_DATABASE = "torch.testing._internal.common_methods_invocations"
_PROBES = 2  # samples of each dtype, of an operator that the table lacks

OPINFOS, REACHING = "OpInfos", "of them reach the table"
FORWARD, BACKWARD, FELL_BACK = "samples pass", "of them backward too", "of them with a call left to PyTorch"
REJECTED, UNTRACED = "samples that eager PyTorch rejects", "samples that fail alike with PyTorch's aot_eager"
EXCLUDED = "samples excluded"


@dataclass(frozen=True)
class Settings:
    samples: int | None
    """The most for each OpInfo and dtype."""
    seed: int
    dtypes: Sequence[str]
    device: str
    runner: str
    deadline: float
    tracebacks: bool


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    entries: set[str] = field(default_factory=set)
    operators: set[str] = field(default_factory=set)
    reasons: Counter = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.counts.update(dict.fromkeys((OPINFOS, REACHING, FORWARD, BACKWARD, FELL_BACK, REJECTED, UNTRACED), 0))

    def add(self, other):
        for name, own in vars(self).items():
            (own.extend if name == "failures" else own.update)(getattr(other, name))


@cache
def opinfos():
    """Importing them takes seconds, and freezes PyTorch's global flags."""
    from tests.backend.more_opinfos import more_opinfos

    database = importlib.import_module(_DATABASE)
    kinds = "binary other pointwise reduce unary".split()
    foreach = [x for kind in kinds for x in getattr(database, f"foreach_{kind}_op_db")]
    return {x.full_name: x for x in (*database.op_db, *foreach, *more_opinfos())}


def _calls(op, dtype, settings):
    """Each with its sample's number and its form. Every sample has a turn before any has a second form."""
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(settings.device)
    options = {"requires_grad": has_gradient and dtype.is_floating_point, "set_seed": False}
    if op.name.startswith("_foreach"):
        options["num_input_tensors"] = [2]
    torch.manual_seed(settings.seed)
    samples = list(enumerate(op.sample_inputs(settings.device, dtype, **options)))
    forms = [x for x in _FORMS if x != "in place" or op.inplace_variant]
    rng = random.Random(f"{settings.seed} {op.full_name} {dtype}")
    rng.shuffle(samples)
    rng.shuffle(forms)
    for lap, (turn, (n, sample)) in itertools.product(range(len(forms)), enumerate(samples)):
        form = forms[(turn + lap) % len(forms)]
        is_strided = all(x.layout == torch.strided for x in tensors_in([sample.input, sample.args]))
        if form == "in place" and not sample.broadcasts_input:
            call = Call(op.inplace_variant, sample)
            call.tensors = [x.detach() for x in call.tensors]
            yield n, form, call
        elif form == "non-contiguous" and is_strided:
            yield n, form, Call(op.op, sample.noncontiguous())
        elif form in ("contiguous", "symbolic"):
            yield n, form, Call(op.op, sample)


@contextmanager
def _noting_entries(entries):
    def noting(target, entry, *arguments):
        result = entry(*arguments)
        entries.add(str(target))
        return result

    with mock.patch.dict(TABLE, {target: partial(noting, target, entry) for target, entry in TABLE.items()}):
        yield


def _attempt(function, *arguments):
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error


def _symptom(error):
    """Its type, and for a mismatch, which tensor differs in what."""
    return type(error), str(error).split()[:2]


def _try(op, call, form, settings, tally):
    """Returns the backend, or None if the sample says nothing about it."""
    if reason := exclusions.reason_to_exclude(op.name, call.tensors):
        tally.counts[EXCLUDED] += 1
        tally.reasons[f"excluded: {reason}"] += 1
        return None
    expected, error = _attempt(run, call, call.tensors)
    if error:
        tally.counts[REJECTED] += 1
        return None
    wide, _ = _attempt(run, call, call.tensors, True)
    fused = None
    if function := exclusions.FUSED.get(op.name):
        fused, _ = _attempt(run, partial(call.through, function), call.tensors)

    def check(backend):
        try:
            function = compiled(call, backend, form == "symbolic")
        except DynamicOutputShapeException:  # a size that depends on data needs symbols
            function = compiled(call, backend, True)
        found = run(function, call.tensors)
        assert_same(found, expected, wide, fused, op.name not in exclusions.UNDEFINED_VALUES)

    backend, entries = RUNNERS[settings.runner](), set()
    with _noting_entries(entries):
        _, error = _attempt(check, backend)
    if error:
        if _symptom(_attempt(check, aot_eager)[1]) != _symptom(error):
            raise error
        tally.counts[UNTRACED] += 1
        tally.reasons[f"fails with aot_eager too: {op.full_name}: {type(error).__name__}"] += 1
        return None
    tally.entries |= entries
    tally.operators |= {x.kernel_name for x in backend.launches}
    tally.reasons.update({str(x) if "no entry" in x.reason else x.reason for x in backend.fallbacks})
    tally.counts.update({FORWARD: 1, BACKWARD: bool(expected.gradients), FELL_BACK: bool(backend.fallbacks)})
    return backend


def _run_dtype(op, dtype, settings, tally):
    lacking = 0
    for tried, (n, form, call) in enumerate(itertools.islice(_calls(op, dtype, settings), settings.samples)):
        if time.time() > settings.deadline or lacking == tried == _PROBES:
            return
        backend, error = _attempt(_try, op, call, form, settings, tally)
        if error:
            shapes, lines = [tuple(x.shape) for x in call.tensors], traceback.format_exception(error)
            text = "".join(lines) if settings.tracebacks else f"{lines[-1].strip():.300}"
            tally.failures.append(f"{op.full_name}, {dtype}, sample {n} {shapes}, {form}: {text}")
        elif backend and backend.programs:
            lacking += any("no entry" in x.reason or "complex" in x.reason for x in backend.programs[0].fallbacks)
        if settings.device == "cuda":
            torch.cuda.synchronize()  # after a kernel's fault, eager PyTorch would seem to reject all later samples


def run_opinfo(settings, name):
    op, tally = opinfos()[name], Tally()
    # Random OpInfos seed the generator inside the operator, which a trace drops. Each run is seeded instead.
    unseeded = mock.patch(f"{_DATABASE}.wrapper_set_seed", lambda op, *rest, **keywords: op(*rest, **keywords))
    with warnings.catch_warnings(action="ignore"), unseeded, torch.backends.cudnn.flags(True, allow_tf32=False):
        for dtype in (getattr(torch, x) for x in settings.dtypes):
            if op.supports_dtype(dtype, settings.device) and time.time() < settings.deadline:
                _run_dtype(op, dtype, settings, tally)
                tally.counts[OPINFOS] = 1
    tally.counts[REACHING] = int(bool(tally.entries))
    return tally
