"""`build`: from a schedule to a kernel."""

import base64
import json
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.evidence import weakest
from tilesched.arch.feeding import obstacle
from tilesched.arch.target import launch_registers
from tilesched.codegen import nvrtc
from tilesched.codegen.cache import cached, lookup
from tilesched.codegen.collection import rare_collections
from tilesched.codegen.duration import block_nanoseconds
from tilesched.codegen.sharing import Anonymous
from tilesched.errors import ArgumentError, CompileError, ScheduleError, TileschedWarning
from tilesched.ir.expr import ZERO, Expr, Var
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.ir.rewrite import substitute
from tilesched.ir.runs import within_a_group
from tilesched.ir.signature import Tensor
from tilesched.lower.early_loads import with_constants
from tilesched.lower.expand import Lowered, with_values
from tilesched.lower.in_place import hazards, with_safe_updates
from tilesched.lower.launches import in_launch_order, split_launches
from tilesched.lower.passes import lower_unit
from tilesched.lower.unit import Unit
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.plan import Launch, Plan, Variant
from tilesched.runtime.report import warnings_of
from tilesched.schedule.plain import schedule_plainly, tile_remaining
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.signs import with_signed_fallback

_AN_OUTPUT = "it is an output, and the schedule ends a launch with it"
_LEFT_IN_MEMORY = "the schedule leaves it in global memory"
_MOST_ASSEMBLERS = 8


@dataclass(frozen=True)
class _Pending:
    """A variant whose CUDA is with NVRTC, in other threads, so that the next launch can be lowered meanwhile."""

    needs_layout: bool
    """Whether it takes only some addresses or strides."""
    result: Callable[[], Variant]

    def then(self, change: Callable[[Variant], Variant]) -> "_Pending":
        return _Pending(self.needs_layout, lambda: change(self.result()))


@contextmanager
def _assemblers() -> Iterator[Executor]:
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_ASSEMBLERS))
    try:
        with rare_collections():
            yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _needs_layout(guards: Iterable[Expr]) -> bool:
    return any(var.kind in ("address", "stride") for guard in guards for var in guard.variables)


def _through_cache(key: object, start: Callable[[], _Pending]) -> _Pending:
    if (found := lookup(key)) is not None:
        return _Pending(_needs_layout(guard for guard, _ in found.guards), lambda: found)
    pending = start()
    return _Pending(pending.needs_layout, cache(lambda: cached(key, pending.result)))


def build(schedule: Schedule) -> Kernel:
    """Compile a schedule; needs no GPU. Stages that it leaves untouched get the plain schedule."""
    schedule = completed(schedule)
    plan = make_plan(schedule)
    for warning in warnings_of(plan.signature, plan.variants[0], schedule.target.device.sms, {}):
        warnings.warn(warning, TileschedWarning, stacklevel=2)
    return Kernel(plan, schedule)


def completed(schedule: Schedule) -> Schedule:
    if not isinstance(schedule, Schedule):
        raise ArgumentError(
            f"Expected a Schedule, not {type(schedule).__name__}. To build an Operator, call tilesched.compile."
        )
    if schedule.trace.open_kernels:
        raise ScheduleError("build: a kernel has been begun and not ended. Call end_kernel.")
    tile_remaining(schedule := schedule.copy())
    schedule.program = with_safe_updates(with_signed_fallback(schedule))
    return schedule


def make_plan(schedule: Schedule, fallback: bool = True, shared: bool = False) -> Plan:
    """Compile a schedule. With `fallback`, add the plain schedule for arguments that it cannot address.

    In a graph of several kernels, or with `shared`, each launch is compiled and cached by itself, under its structure.
    """
    operator, target = schedule.operator, schedule.target
    nvrtc.require(target)
    shared = shared or schedule.trace.has_independent_kernels
    fallback &= not any(op.is_remote for op in schedule.program.operations.values())  # it would store only here
    with _assemblers() as pool:
        pending = [_variant(pool, schedule, shared)]
        if fallback and pending[0].needs_layout:
            schedule_plainly(plain := Schedule(operator, target))
            pending.append(_variant(pool, plain, shared))
        variants = [x.result() for x in pending]
    evidence = weakest([name for launch in variants[0].launches for name in launch.instructions], target.name)
    return Plan(operator.name, target.name, target.capability, schedule.program.signature, tuple(variants), evidence)


def with_constant_inputs(plan: Plan, schedule: Schedule, names: Collection[str]) -> Plan:
    """A plan of `schedule` whose threads load the inputs `names` early. So its first launch overlaps no earlier one."""
    old, *others = plan.variants
    with _assemblers() as pool:
        new = _variant(pool, schedule, True, names).result()
    launches = (replace(new.launches[0], overlaps=False), *new.launches[1:])
    return replace(plan, variants=(replace(new, launches=launches, sizes=old.sizes, origin=old.origin), *others))


def _variant(pool: Executor, schedule: Schedule, shared: bool, constants: Collection[str] = ()) -> _Pending:
    trace, schedule = schedule.trace.to_json(), schedule.copy()
    schedule.program = with_safe_updates(schedule.program)
    if shared:
        pending = _launches(schedule, partial(_shared_part, pool, {}), True, constants)
    else:
        key = [nvrtc.version(), schedule.target.name, schedule.operator.to_json(), trace]
        pending = _through_cache(key, lambda: _launches(schedule, partial(_part, pool), False))
    return pending.then(partial(replace, trace=json.dumps(trace), hazards=hazards(schedule.program)))


def _launches(
    schedule: Schedule, start: Callable[[Unit], _Pending], shared: bool, constants: Collection[str] = ()
) -> _Pending:
    """The schedule's launches, each compiled as a variant of its own, and then joined into one."""
    program, target, name = schedule.program, schedule.target, schedule.operator.name
    units = with_constants(split_launches(program, target, name), constants)
    own = [start(replace(unit, is_chained=shared or len(units) > 1)) for unit in units]
    spare = [*map(start, split_launches(program.fallback, target, f"{name}_fallback"))] if program.fallback else []
    return _Pending(
        any(x.needs_layout for x in own + spare),
        lambda: _joined(schedule, units, [x.result() for x in own], [x.result() for x in spare]),
    )


def _joined(schedule: Schedule, units: list[Unit], parts: list[Variant], fallback: list[Variant]) -> Variant:
    program, target = schedule.program, schedule.target
    cuts = [
        (tensor, why or (_AN_OUTPUT if program.is_output(tensor.name) else _LEFT_IN_MEMORY))
        for part in parts[:-1]
        for tensor, why in part.cuts
    ]
    parts = in_launch_order(units, parts, _bound)
    for part in fallback:  # its blocks usually leave at once
        parts.append(replace(part, launches=tuple(replace(x, block_nanoseconds=ZERO) for x in part.launches)))
    slow = [
        f"{op.name} stays off the tensor cores, and will be slow: "
        + (obstacle(op, program, target) or "its schedule does not tensorize it.")
        for op in program.operations.values()
        if is_matmul(within_a_group(op, program)) and instruction_of(op).issuer == "each"
    ]
    arguments = {tensor.name for tensor in (*program.signature.inputs, *program.signature.outputs)}
    return Variant(
        tuple(dict(guard for part in parts for guard in part.guards).items()),
        tuple(dict.fromkeys(tensor for part in parts for tensor in part.workspaces if tensor.name not in arguments)),
        tuple(launch for part in parts for launch in part.launches),
        tuple(dict.fromkeys([*slow, *(note for part in parts for note in part.warnings)])),
        cuts=tuple(dict.fromkeys(cuts)),
    )


def _bound(part: Variant, values: dict[Var, Expr]) -> Variant:
    """A launch with some of its scalars given."""
    (launch,) = part.launches
    launch = replace(launch, parameters=tuple(x and with_values(x, values) for x in launch.parameters))
    return replace(part, guards=tuple((substitute(x, values), words) for x, words in part.guards), launches=(launch,))


def _shared_part(pool: Executor, known: dict[str, _Pending], unit: Unit) -> _Pending:
    anonymous = Anonymous(unit)
    with suppress(ScheduleError):
        if anonymous.digest not in known:
            key = [nvrtc.version(), anonymous.digest]
            known[anonymous.digest] = _through_cache(key, lambda: _part(pool, anonymous.unit))
        return known[anonymous.digest].then(anonymous.named)
    return _part(pool, unit)  # raises the error again, in the user's names


def _part(pool: Executor, unit: Unit) -> _Pending:
    from tilesched.codegen.tirx import cuda_source  # a kernel from the cache needs no TVM

    lowered = lower_unit(unit)
    source, symbol, parameters = cuda_source(lowered.program, unit.target.name)
    assembly = pool.submit(nvrtc.assemble, source, unit.target.name)
    return _Pending(
        _needs_layout(lowered.guards),
        lambda: _alone(unit, lowered, *_launch(lowered, source, symbol, parameters, assembly.result())),
    )


def _alone(unit: Unit, lowered: Lowered, launch: Launch, notes: tuple[str, ...]) -> Variant:
    """One launch. Its `workspaces` are all the global tensors that it uses, and its `cuts` those that it writes."""
    buffers = lowered.unit.storage.buffers
    written = dict.fromkeys(task.name for task in lowered.unit.tasks if buffers[task.name].memory == "global")
    tensors = {x: Tensor(x, buffers[x].shape, buffers[x].dtype) for x in (*written, *sorted(launch.tensors))}
    return Variant(
        tuple(lowered.guards.items()),
        tuple(tensors.values()),
        (replace(launch, block_nanoseconds=block_nanoseconds(unit)),),
        notes,
        cuts=tuple((tensors[name], buffers[name].why or "") for name in written),
    )


def _launch(
    lowered: Lowered, source: str, symbol: str, parameters: list[Var], assembly: nvrtc.Assembly
) -> tuple[Launch, tuple[str, ...]]:
    unit, program = lowered.unit, lowered.program
    if program.exclusive and assembly.registers != launch_registers(program.threads // WARP_SIZE):
        raise CompileError(
            f"ptxas gave {symbol} {assembly.registers} registers a thread, too few for its setmaxnreg budgets."
        )
    launch = Launch(
        symbol,
        program.threads,
        program.cluster,
        program.shared_bytes,
        unit.clusters,
        unit.persistent,
        tuple(lowered.arguments.get(var) for var in parameters),
        tuple(dict.fromkeys(instruction_of(task).name for task in unit.tasks)),
        assembly.registers,
        assembly.spilled_bytes,
        source,
        assembly.ptx,
        base64.b64encode(assembly.cubin).decode(),
        unit.tmem_columns,
        unit.target.supports("dependent launch"),
    )
    if assembly.spilled_bytes:
        return launch, (f"{symbol} spills {assembly.spilled_bytes} bytes of registers to memory.", *assembly.warnings)
    return launch, assembly.warnings
