"""Move each release of an asynchronously read stage to where waiting for that read costs nothing."""

from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common.matrices import matrices
from tilesched.arch.target import WARPGROUP
from tilesched.ir.expr import ZERO, less
from tilesched.ir.lowered.sync import Handover, Wait
from tilesched.ir.lowered.task import IfAny, Task
from tilesched.ir.program import Body, For, Nest, Statement
from tilesched.lower.unit import Unit, tasks_in

_NARROW_COLUMNS, _SHORT_RING = 32, 3


def postpone_releases(unit: Unit) -> Unit:
    queued = [task for task in unit.tasks if instruction_of(task).queue]

    def must_precede(release: Handover, node: Statement) -> bool:
        if isinstance(node, Task):  # which has to wait for the stage's last reader anyway
            readers = [task for task in queued if not set(task.sources).isdisjoint(release.channel.buffers)]
            last = [task for task in readers if task.role == release.role][-1:]
            in_flight = {x for task in last for x in (task.name, *task.sources) if x in unit.storage.registers}
            return not instruction_of(node).queue and not in_flight.isdisjoint((node.name, *node.sources))
        if isinstance(node, IfAny):
            return any(must_precede(release, inner) for inner in node.body)
        return isinstance(node, Nest) or (isinstance(node, Wait) and node.channel == release.channel)

    def rearrange(body: Body, loop: For | None) -> tuple[Body, list[Statement]]:
        """The new body, and what must follow its loop."""
        statements: list[Statement] = []
        for node in body:
            if isinstance(node, Nest):
                inner, after_loop = rearrange(
                    node.body, node if isinstance(node, For) and node.kind == "serial" else None
                )
                statements += [replace(node, body=inner), *after_loop]
            else:
                statements.append(node)
        after_loop = []
        for release in [node for node in body if isinstance(node, Handover) and node.age]:
            at = next(n for n, node in enumerate(statements) if node is release)
            readers = [
                n for n in statements[:at] if any(set(t.sources) & set(release.channel.buffers) for t in tasks_in([n]))
            ]
            if release.arrival.side == "full" or not readers or isinstance(readers[-1], Nest):
                continue
            stop = next((n for n in range(at, len(statements)) if must_precede(release, statements[n])), None)
            if stop is not None:
                statements.insert(stop - 1, statements.pop(at))
            elif (
                loop
                and (unit.roles[release.role].warps <= WARPGROUP or _rotates_operands(unit, body, release))
                and loop.start is ZERO
                and release.channel.stages > 1
                and sum(node == release for node in body) == 1
                and not must_precede(release, tasks_in(body)[0])
            ):
                # Nothing else in this iteration waits, so release the stage after the next one's reads are issued.
                # Several warpgroups hide one another's waits, and gain more from having the stage refilled sooner.
                del statements[at]
                statements.append(release.lagging(2, less(loop.start, loop.var)))
                after_loop.append(release.lagging(1, less(loop.start, loop.stop)))
            elif loop and (later := [n for n in range(at, len(statements)) if isinstance(statements[n], Task)]):
                statements.insert(later[-1], statements.pop(at))
        return tuple(statements), after_loop

    return replace(unit, streams={role: rearrange(stream, None)[0] for role, stream in unit.streams.items()})


def _rotates_operands(unit: Unit, body: Body, release: Handover) -> bool:
    """Whether a loop only computes pieces of an operand and multiplies them, and can begin during its last MMAs.

    Narrow MMAs end so soon that waiting for them costs less than holding a stage for another iteration, and a
    short ring cannot spare one.
    """
    mmas = [task for task in tasks_in(body) if instruction_of(task).kind]
    pieces = [task.name for task in tasks_in(body) if task not in mmas]
    operands = {name for task in mmas for name in task.sources if name in unit.storage.registers}
    if not pieces or pieces[0] == pieces[-1] or not operands.issuperset(pieces):
        return False
    return release.channel.stages > _SHORT_RING and all(matrices(task).sizes[1] > _NARROW_COLUMNS for task in mmas)
