"""The GPUs that tilesched compiles for."""

from dataclasses import dataclass

from tilesched.errors import TargetError

REGISTER_FILE = 65536
THREAD_REGISTERS = 255
WORKING_REGISTERS = 26  # what ptxas needs beside the operands of a tensor-core instruction
BLOCK_WARPS = 32
WARPGROUP = 4
LARGEST_CLUSTER = 8


@dataclass(frozen=True)
class Device:
    """A typical GPU of a target, for estimates only."""

    name: str
    multiprocessors: int
    clock: float
    """Hertz, under a matrix product's load."""
    tensor_rate: int
    """16-bit multiply-adds in a cycle of one multiprocessor."""
    memory_bandwidth: float
    cache_bandwidth: float
    cache_bytes: int


@dataclass(frozen=True)
class Target:
    name: str
    aliases: tuple[str, ...]
    capability: tuple[int, int]
    features: frozenset[str]
    shared_bytes: int
    device: Device

    def supports(self, feature: str) -> bool:
        return feature in self.features

    def __str__(self) -> str:
        return self.name


TARGETS = (
    Target(
        "sm_90a",
        ("h100", "h200", "hopper"),
        (9, 0),
        frozenset({"threads", "tma", "wgmma", "stmatrix", "cluster", "setmaxnreg", "dependent launch"}),
        232448,
        Device("H100 SXM", 132, 1.45e9, 2048, 3.0e12, 6.0e12, 50 * 2**20),
    ),
)
DEFAULT = TARGETS[0]


def find_target(name: str | Target) -> Target:
    if isinstance(name, Target):
        return name
    for target in TARGETS:
        if str(name).strip().lower() in (target.name, *target.aliases):
            return target
    known = ", ".join(f"{target.name} ({', '.join(target.aliases)})" for target in TARGETS)
    raise TargetError(f"The target {name!r} is not supported. Use one of: {known}.")


def target_of(capability: tuple[int, int], device: str) -> Target:
    for target in TARGETS:
        if target.capability == capability:
            return target
    raise TargetError(
        f"This GPU ({device}, compute capability {capability[0]}.{capability[1]}) is not supported. "
        f"To compile for another, name it: target={DEFAULT.name!r}."
    )
