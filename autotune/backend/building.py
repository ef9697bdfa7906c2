"""Choose and build a program's distinct kernels, in parallel and through the compile cache."""

import atexit
import hashlib
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tilesched.arch.target import Target, find_target
from tilesched.autotune.backend.options import Options
from tilesched.autotune.backend.program import Launch
from tilesched.autotune.measure.build_pool import Builders, spare_cores
from tilesched.codegen import cache as compile_cache
from tilesched.codegen import nvrtc
from tilesched.errors import CompileError, TileschedError
from tilesched.frontend.operator import Operator
from tilesched.runtime.bundle import LoadedKernel
from tilesched.runtime.plan import Plan

_DEADLINE = 1200  # seconds for one operator
_IDLE_SECONDS = 30  # after which the workers leave; a backward pass or the next graph comes sooner


def build_all(launches: Sequence[Launch], target: Target, options: Options) -> dict[str, LoadedKernel | str]:
    """The kernel for each name, or why there is none."""
    nvrtc.require(target)
    distinct = {launch.kernel_name: launch for launch in launches}
    if options.trials:
        _tune(distinct, Counter(launch.kernel_name for launch in launches), target, options)
    log = None if options.log is None or not Path(options.log).expanduser().exists() else Path(options.log).expanduser()
    common = [nvrtc.version(), _chooser_digest(), target.name, log and hashlib.sha256(log.read_bytes()).hexdigest()]
    keys = {name: [*common, x.operator.to_json(), x.hints, x.constants] for name, x in distinct.items()}
    plans: dict[str, Plan | str | None] = {name: compile_cache.lookup(key) for name, key in keys.items()}
    missing = sorted(
        (name for name, plan in plans.items() if plan is None), key=lambda x: -_effort(distinct[x].operator)
    )
    if missing and not find_spec("tvm"):
        raise CompileError("Building kernels needs TVM, which is not installed. Install it, or give the option bundle.")
    requests = {
        name: (keys[name], distinct[name].operator, target.name, log, distinct[name].hints, distinct[name].constants)
        for name in missing
    }
    plans.update(_POOL.build(requests, target))
    return {
        name: LoadedKernel(plan, plan.variants[0].origin, distinct[name].operator.to_json())
        if isinstance(plan, Plan)
        else str(plan)
        for name, plan in plans.items()
    }


@cache
def _chooser_digest() -> str:
    """Of what chooses a schedule: the planner, the search and the cost model's measurements."""
    here = Path(__file__).parent.parent
    folders = here.parent / "schedules", *(here / name for name in ("api", "cost_model", "search"))
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".gz"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _effort(operator: Operator) -> int:
    return sum(4 if op.combiner else 1 for op in operator.program.operations.values())


def _build(
    key: Any, operator: Operator, target: str, log: Path | None, sizes: Mapping[str, int], constants: Sequence[str]
) -> Plan | str:
    from tilesched.autotune.api.compile import compile_from
    from tilesched.autotune.log import scan_log
    from tilesched.codegen.build import with_constant_inputs

    def make() -> Plan:
        # The executor aligns what it is given, so only a symbolic stride can need the plain schedule.
        kernel = compile_from(
            scan_log(log) if log else [], operator, find_target(target), sizes or None, None, fallback=bool(sizes)
        )
        first, *others = kernel.plan.variants
        plan = replace(kernel.plan, variants=(replace(first, origin=kernel.origin), *others))
        return with_constant_inputs(plan, kernel.schedule, constants) if constants else plan

    try:
        return compile_cache.cached(key, make)
    except TileschedError as error:
        return str(error)
    except Exception as error:  # a fault in one operator's compilation must not cost the user the whole model
        return f"the compiler failed with {type(error).__name__}: {error}"


def _tune(launches: Mapping[str, Launch], counts: Mapping[str, int], target: Target, options: Options) -> None:
    from tilesched.autotune.api.session import budget_of
    from tilesched.autotune.api.task_specs import TaskSpec
    from tilesched.autotune.api.tune import PATIENCE, tune_specs
    from tilesched.autotune.cli.progress import showing_progress

    operators = {name: launch.operator.at(launch.hints) for name, launch in launches.items()}
    specs = [TaskSpec(name, counts[name], lambda x=x: (x, None)) for name, x in operators.items()]  # type: ignore[misc]
    budget = budget_of(options.trials, options.seconds, PATIENCE)
    graph = hashlib.sha256(repr(sorted(counts.items())).encode()).hexdigest()[:12]
    with showing_progress(options.trials, options.seconds, len(specs)) as observe:
        tune_specs(specs, target, budget, options.log, observe, graph=graph)


class _Pool:
    """Build workers, which stay for a while, since loading the compiler takes seconds."""

    def __init__(self) -> None:
        self.builders: Builders | None = None
        self.lock, self.timer = threading.Lock(), threading.Timer(0, int)
        atexit.register(self.stop)

    def stop(self) -> None:
        if builders := self.builders:
            self.builders = None
            builders.close()

    def _stop_if_idle(self) -> None:
        with self.lock:
            self.stop()

    def build(self, requests: Mapping[str, Sequence[Any]], target: Target) -> dict[str, Plan | str]:
        found: dict[str, Plan | str] = {}
        with self.lock, _progress(len(requests)) as advance:
            if min(spare_cores(), len(requests)) < 2:
                for name, request in requests.items():
                    found[name] = _build(*request)
                    advance()
                return found
            self.timer.cancel()
            self.builders = builders = self.builders or Builders(target.name)
            try:
                futures = {builders.begin(_DEADLINE, _build, *request): name for name, request in requests.items()}
                for future in as_completed(futures):
                    found[futures[future]] = future.result()
                    advance()
            except BaseException:
                self.stop()
                raise
            self.timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
            self.timer.daemon = True
            self.timer.start()
        return found


@contextmanager
def _progress(count: int) -> Iterator[Any]:
    """A bar, on a terminal only."""
    from rich.progress import MofNCompleteColumn, Progress

    from tilesched.autotune.cli.console import err

    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=err, transient=True, disable=not (count and err.is_terminal)) as bar:
        task = bar.add_task("tilesched: building kernels", total=count)
        yield lambda: bar.advance(task)


_POOL = _Pool()
