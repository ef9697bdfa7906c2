"""The kernel prologue: tensor map prefetch, programmatic dependent launch, and `setmaxnreg`."""

from collections.abc import Iterable

from tilesched.ir.expr import Var
from tilesched.ir.lowered.thread import Code


def prefetch_maps(code: Code, tensor_maps: Iterable[Var]) -> None:
    for tensor_map in tensor_maps:
        code.ptx("prefetch.tensormap", tensor_map)


def release_next_kernel(code: Code) -> None:
    """Let the next kernel start its prologue once all this one's blocks have started, so it takes no room of theirs."""
    code.ptx("griddepcontrol.launch_dependents")


def await_previous_kernel(code: Code) -> None:
    code.ptx("griddepcontrol.wait")


def set_max_registers(code: Code, present: int, budget: int) -> None:
    """`setmaxnreg`, which all warps of a warpgroup must execute together."""
    code.ptx(f"setmaxnreg.{'inc' if budget > present else 'dec'}.sync.aligned.u32", budget)
