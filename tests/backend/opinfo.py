"""Run PyTorch's OpInfo samples through the backend, forward and backward, and compare with eager PyTorch.

    python -m tests.backend.opinfo [names] [--samples 4]
    python -m tests.backend.opinfo --run schedules --samples 1
    python -m tests.backend.opinfo --device cuda --samples 1 --processes 16 --seconds 480

A sample runs as it is, non-contiguous, with symbolic sizes, and in place.
"""

import argparse
import gc
import logging
import math
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from tests.backend.runners import RUNNERS
from tests.backend.sampling import DTYPES, Settings, Tally, opinfos, run_opinfo
from tilesched.autotune.backend.aten import TABLE


def _start(cores=None):
    if cores:
        os.sched_setaffinity(0, [cores.get()])  # with one core, the backend builds in this process
    torch.set_num_threads(1)
    opinfos()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    logging.disable(logging.ERROR)  # PyTorch logs each error of a trace before it raises it


def _tallies(names, settings, processes):
    work = partial(run_opinfo, settings)
    if processes == 1:
        _start()
        yield from map(work, names)
        return
    context, own = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    cores = context.Queue()
    for n in range(processes):
        cores.put(own[n % len(own)])
    with ProcessPoolExecutor(processes, context, _start, (cores,)) as pool:
        yield from pool.map(work, names)


def _parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="of OpInfos; by default all")
    parser.add_argument("--count", type=int, help="take only so many of them")
    parser.add_argument("--samples", type=int, help="the most for each OpInfo and dtype; by default all")
    parser.add_argument("--seed", type=int, default=0, help="chooses the OpInfos, the samples and their values")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--run", choices=RUNNERS, help="by default declarations, and on a GPU kernels")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no sample after this time")
    parser.add_argument("--tracebacks", action="store_true")
    parser.add_argument("--reasons", action="store_true", help="list why calls fell back or samples were left out")
    return parser


def _report(total, given):
    print(f"PyTorch {torch.__version__}, {given.device}")
    counts = {**total.counts, "distinct operators": len(total.operators), "failures": len(total.failures)}
    for what, count in counts.items():
        print(f"{count:7} {what}")
    if not given.names and not given.count:
        unreached = sorted(set(map(str, TABLE)) - total.entries)
        print(f"{len(unreached):7} of {len(TABLE)} table entries never reached", *unreached)
    for reason, count in total.reasons.most_common() if given.reasons else ():
        print(f"{count:7} x {reason}")


def main():
    given = (parser := _parser()).parse_args()
    if unknown := set(given.names) - opinfos().keys():
        parser.error(f"there is no OpInfo {min(unknown)}")
    names, total = given.names or list(opinfos()), Tally()
    random.Random(given.seed).shuffle(names)
    runner = given.run or ("kernels" if given.device == "cuda" else "declarations")
    deadline = time.time() + given.seconds
    settings = Settings(given.samples, given.seed, given.dtypes, given.device, runner, deadline, given.tracebacks)
    for tally in _tallies(names[: given.count], settings, given.processes):
        total.add(tally)
        for failure in tally.failures:
            print("FAILED", failure, file=sys.stderr, flush=True)
    _report(total, given)
    return bool(total.failures)


if __name__ == "__main__":
    sys.exit(main())
