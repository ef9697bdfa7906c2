"""Run PyTorch's OpInfo samples through the backend, forward and backward, and compare with eager PyTorch.

python -m tests.backend.opinfo [names] [--samples 8]
python -m tests.backend.opinfo --schedule --samples 1     # through the planner and the lowering for sm_90a
python -m tests.backend.opinfo --device cuda --samples 1 --processes 16 --seconds 480
"""

import argparse
import gc
import importlib
import logging
import multiprocessing
import os
import random
import sys
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from unittest import mock

import torch
from torch._dynamo.backends.debugging import aot_eager

from tests.backend import exclusions
from tests.backend.runners import Built, Scheduled
from tests.backend.samples import Call, assert_same, compiled, run
from tests.backend.support import Declared, tensors_in
from tilesched.autotune.backend.aten import TABLE

DTYPES = ("float32", "bfloat16", "int64", "bool")
_FORMS = ("contiguous", "non-contiguous", "symbolic", "in place")
_DATABASE = "torch.testing._internal.common_methods_invocations"
_PROBES = 2  # samples of each dtype, of an operator that the table lacks


@dataclass(frozen=True)
class Settings:
    samples: int | None = None
    """The most for each OpInfo and dtype. Each sample then takes one form, and otherwise all."""
    seed: int = 0
    dtypes: tuple[str, ...] = DTYPES
    device: str = "cpu"
    schedule: bool = False
    deadline: float = float("inf")
    verbose: bool = False


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    entries: set[str] = field(default_factory=set)
    operators: set[str] = field(default_factory=set)
    reasons: Counter = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    def add(self, other):
        for name, own in vars(self).items():
            (own.extend if name == "failures" else own.update)(getattr(other, name))


@cache
def opinfos():
    """Importing them takes seconds."""
    from tests.backend.more_opinfos import more_opinfos

    database = importlib.import_module(_DATABASE)
    kinds = "binary other pointwise reduce unary".split()
    foreach = [x for kind in kinds for x in getattr(database, f"foreach_{kind}_op_db")]
    return {x.full_name: x for x in (*database.op_db, *foreach, *more_opinfos())}


@contextmanager
def _noting_entries(entries):
    def noting(target, entry, *arguments):
        result = entry(*arguments)
        entries.add(str(target))
        return result

    with mock.patch.dict(TABLE, {target: partial(noting, target, entry) for target, entry in TABLE.items()}):
        yield


def _calls(op, dtype, settings):
    """Each with its form and the number of its sample."""
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(settings.device)
    has_gradient = has_gradient and dtype.is_floating_point
    forms = [x for x in _FORMS if x != "in place" or op.inplace_variant]
    torch.manual_seed(settings.seed)
    short = {"num_input_tensors": [2]} if op.name.startswith("_foreach") else {}
    samples = list(op.sample_inputs(settings.device, dtype, requires_grad=has_gradient, set_seed=False, **short))
    pairs = [(n, form) for n in range(len(samples)) for form in forms]
    rng = random.Random(f"{settings.seed} {op.full_name} {dtype}")
    if settings.samples is not None and len(pairs) > settings.samples:
        numbers = rng.sample(range(len(samples)), len(samples))
        first = rng.randrange(len(forms))
        pairs = [(n, forms[(first + k + lap) % len(forms)]) for lap in range(len(forms)) for k, n in enumerate(numbers)]
    for n, form in pairs[: settings.samples]:
        sample = samples[n]
        is_strided = all(x.layout == torch.strided for x in tensors_in([sample.input, sample.args]))
        if form == "non-contiguous" and is_strided:
            sample = sample.noncontiguous()
        call = Call(op.inplace_variant if form == "in place" else op.op, sample)
        if form == "in place":
            call.tensors = [x.detach() for x in call.tensors]
        if not (form == "in place" and sample.broadcasts_input):
            yield n, form, call


def _attempt(function):
    try:
        return function(), None
    except Exception as error:
        return None, error


def _try(op, call, form, settings, tally):
    """Returns the backend, or None if the sample says nothing about it."""
    expected, error = _attempt(lambda: run(call, call.tensors))
    if error:
        tally.counts["samples that eager PyTorch rejects"] += 1
        return None
    wide, _ = _attempt(lambda: run(call, call.tensors, is_wide=True))

    def check(backend):
        found = run(compiled(call, backend, form == "symbolic"), call.tensors)
        assert_same(found, expected, wide, op.name not in exclusions.UNDEFINED_VALUES)

    backend, entries = (Built if settings.device == "cuda" else Scheduled if settings.schedule else Declared)(), set()
    with _noting_entries(entries):
        _, error = _attempt(lambda: check(backend))
    if error and (own := _attempt(lambda: check(aot_eager))[1]) and str(own)[:12] == str(error)[:12]:
        tally.counts["samples that fail alike with PyTorch's aot_eager"] += 1
        tally.reasons[f"aot_eager: {op.full_name}: {type(own).__name__}"] += 1
        return None
    if error:
        raise error
    tally.entries |= entries
    tally.operators |= {x.kernel_name for x in backend.launches}
    tally.reasons.update({str(x) if "no entry" in x.reason else x.reason for x in backend.fallbacks})
    tally.counts["samples that pass forward"] += 1
    tally.counts["samples that pass backward too"] += bool(expected.gradients)
    tally.counts["samples that pass with a call left to PyTorch"] += bool(backend.fallbacks)
    return backend


def run_opinfo(name, settings):
    op, tally = opinfos()[name], Tally()
    for dtype in (getattr(torch, x) for x in settings.dtypes):
        lacking = 0
        for n, form, call in _calls(op, dtype, settings) if op.supports_dtype(dtype, settings.device) else ():
            if time.time() > settings.deadline or lacking == _PROBES:
                break
            try:
                backend = _try(op, call, form, settings, tally)
            except Exception as error:
                shapes = [tuple(x.shape) for x in call.tensors]
                where = traceback.extract_tb(error.__traceback__)[-1]
                text = "".join(traceback.format_exception(error)) if settings.verbose else f"{error!s:.200}"
                tally.failures.append(
                    f"{name}, {dtype}, sample {n} {shapes}, {form}: {type(error).__name__} in {where.name}: {text}"
                )
                continue
            forward = backend.programs[0].fallbacks if backend and backend.programs else []
            is_lacking = not backend or any("no entry" in x.reason or "complex" in x.reason for x in forward)
            lacking = lacking + 1 if is_lacking and lacking >= 0 else -1
    tally.counts["OpInfos"] = 1
    tally.counts["OpInfos that reach the table"] = int(bool(tally.entries))
    return tally


@contextmanager
def prepared():
    """Random OpInfos seed the generator inside the operator, which a trace drops. Each run is seeded instead."""
    opinfos()
    unseeded = mock.patch(f"{_DATABASE}.wrapper_set_seed", lambda op, *rest, **keywords: op(*rest, **keywords))
    with warnings.catch_warnings(), unseeded, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        yield


def _work(settings, name):
    with prepared():
        tally = run_opinfo(name, settings)
    if settings.device == "cuda":
        torch.cuda.synchronize()  # after a kernel's fault, stop: eager PyTorch would seem to reject all later samples
    return tally


def _start(cores=None):
    if cores:
        os.sched_setaffinity(0, [cores.get()])  # with one core, the backend builds in this process
    torch.set_num_threads(1)
    opinfos()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    logging.disable(logging.ERROR)  # PyTorch logs each error of a trace before it raises it


def _tallies(names, settings, processes):
    if processes == 1:
        _start()
        yield from map(partial(_work, settings), names)
        return
    context, own = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    cores = context.Queue()
    for n in range(processes):
        cores.put(own[n % len(own)])
    with ProcessPoolExecutor(processes, context, _start, (cores,)) as pool:
        yield from pool.map(partial(_work, settings), names)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="of OpInfos; by default all")
    parser.add_argument("--samples", type=int, help="the most for each OpInfo and dtype; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda builds and runs kernels")
    parser.add_argument("--schedule", action="store_true", help="interpret schedules, not declarations")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no sample after this time")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    parser.add_argument("--reasons", action="store_true", help="list why calls were left to PyTorch")
    given = parser.parse_args()
    if unknown := set(given.names) - opinfos().keys():
        parser.error(f"there is no OpInfo {min(unknown)}")
    names, total = given.names or list(opinfos()), Tally()
    random.Random(given.seed).shuffle(names)
    deadline = time.time() + given.seconds
    settings = Settings(
        given.samples, given.seed, tuple(given.dtypes), given.device, given.schedule, deadline, given.verbose
    )
    for tally in _tallies(names, settings, given.processes):
        total.add(tally)
        for failure in tally.failures:
            print("FAILED", failure, flush=True)
    print(f"PyTorch {torch.__version__}, {given.device}")
    for what, count in [*total.counts.items(), ("distinct operators", len(total.operators))]:
        print(f"{count:7} {what}")
    print(f"{len(total.failures):7} failures")
    for reason, count in total.reasons.most_common() if given.reasons else ():
        print(f"{count:7} x {reason}")
    if not given.names:
        unreached = sorted(set(map(str, TABLE)) - total.entries)
        print(f"{len(unreached):7} of {len(TABLE)} table entries never reached", *unreached)
    return bool(total.failures)


if __name__ == "__main__":
    sys.exit(main())
