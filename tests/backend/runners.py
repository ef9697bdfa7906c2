"""The backends that OpInfo samples run through, from the quickest to the most real."""

from tests.backend.support import Declared
from tilesched.autotune.backend.executor import Executor
from tilesched.autotune.backend.options import Options
from tilesched.autotune.backend.running import _updating, from_numpy, interpreting, launching, schedule_of, to_numpy


class Scheduled(Declared):
    """Plans and lowers each operator for sm_90a, and interprets the schedule."""

    def function(self, operator):
        from tests.emulator.launch import lower_once
        from tests.support import by_rule

        lower_once(schedule := by_rule(operator, target="sm_90a"))
        return interpreting(schedule)


class Built(Declared):
    """Builds kernels, and launches them on a GPU. An operator that does not compile is a failure here."""

    def executor(self, graph, switches):
        from tilesched.autotune.backend.entry import compiled

        program, kernels = compiled(graph, switches, Options())
        self.programs.append(program)
        for fallback in program.fallbacks:
            assert not fallback.reason.startswith(("it does not compile", "the backend failed")), fallback
        if program.device.type != "cuda":
            schedules = {x.kernel_name: schedule_of(x.operator, kernels[x.kernel_name]) for x in program.launches}
            return Executor(program, {name: interpreting(schedule) for name, schedule in schedules.items()})
        return Executor(program, {name: launching(kernel) for name, kernel in kernels.items()})


class Emulated(Declared):
    """Runs the thread programs for sm_90a in the emulator."""

    def function(self, operator):
        from tests.emulator import emulate
        from tests.support import by_rule

        schedule = by_rule(operator, target="sm_90a")

        def run(device, inputs, scalars):
            found = emulate(schedule, *map(to_numpy, inputs), **scalars)
            results = tuple(from_numpy(x, device) for x in (found if isinstance(found, tuple) else [found]))
            return _updating(operator.signature, inputs, results)

        return run


RUNNERS = {"declarations": Declared, "schedules": Scheduled, "emulator": Emulated, "kernels": Built}
