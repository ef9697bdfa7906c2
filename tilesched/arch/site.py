"""The context in which an instruction is emitted: its tiles' storage, its role, and the kernel's arguments."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tilesched.arch.target import Target
from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import byte_count, fields_of, is_narrow, is_tuple, size_of
from tilesched.ir.expr import FALSE, TRUE, Expr, Load, Var, equal, weighted_sum
from tilesched.ir.lowered.layout import LANE, WARP_SIZE, RegisterLayout, SharedLayout, warp_index
from tilesched.ir.lowered.thread import BLOCK, ELECTED, Code, Registers, element
from tilesched.ir.lowered.tmem import Format, TmemLayout, shared_layout
from tilesched.ir.program import Buffer
from tilesched.ir.text import unique
from tilesched.runtime.plan import TensorMap, address_of, stride_of


@dataclass(frozen=True)
class Storage:
    buffers: dict[str, Buffer]
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The tile shapes of the on-chip buffers."""
    registers: dict[str, RegisterLayout] = field(default_factory=dict)
    packed: frozenset[str] = frozenset()
    """The register buffers of 8 or 16 bits that fill whole words, as tensor cores read them."""
    formats: dict[str, Format] = field(default_factory=dict)
    """The buffers in a layout that tensor cores dictate."""

    def is_scales(self, name: str) -> bool:
        return self.formats.get(name) == "scales"

    def copy(self) -> "Storage":
        """A copy whose buffers, shapes and register layouts a pass may change."""
        return replace(self, buffers=dict(self.buffers), shapes=dict(self.shapes), registers=dict(self.registers))

    def memory(self, name: str) -> str:
        return self.buffers[name].memory

    def shared(self, name: str) -> SharedLayout:
        return shared_layout(self.buffers[name], self.shapes[name], self.formats.get(name))

    def tmem(self, name: str) -> TmemLayout:
        return TmemLayout.of(self.buffers[name], self.shapes[name], self.formats.get(name))

    def place_of(self, name: str) -> str:
        """The buffer that `name` aliases, or `name` itself."""
        return self.buffers[name].host or name

    def words(self, name: str) -> int:
        """The 32-bit registers that a register buffer takes in each thread."""
        count, dtype = len(self.registers[name].registers), self.buffers[name].dtype
        fields = fields_of(dtype) if is_tuple(dtype) else (dtype,)
        return (
            count * size_of(dtype) // 4 if name in self.packed else count * sum(max(size_of(x) // 4, 1) for x in fields)
        )


@dataclass
class Arguments:
    """What the emitted code needs from the host."""

    tensor_maps: dict[TensorMap, Var] = field(default_factory=dict)
    guards: dict[Expr, str] = field(default_factory=dict)

    def tensor_map(self, recipe: TensorMap) -> Var:
        name = unique(f"{recipe.tensor}_map", {var.name for var in self.tensor_maps.values()})
        return self.tensor_maps.setdefault(recipe, Var(name, "tensor map", "tensor map", 0, 0))

    def require(self, condition: Expr, words: str) -> None:
        if condition is FALSE:
            raise ScheduleError(f"build: the kernel would run only where {words}, which is never so.")
        if condition is not TRUE:
            self.guards.setdefault(condition, words)

    def require_aligned_rows(self, buffer: Buffer, alignment: int) -> None:
        *outer, last = (stride_of(buffer.name, d) for d in range(len(buffer.shape)))
        self.require(equal(last, 1), f"the last dimension of {buffer.name} is contiguous")
        for amount in (address_of(buffer.name), *(byte_count(stride, buffer.dtype) for stride in outer)):
            self.require(equal(amount % alignment, 0), f"the rows of {buffer.name} are aligned to {alignment} bytes")


Evaluate = Callable[[Expr], Expr]
"""Gives an expression's value at one point of a task."""


@dataclass
class Site:
    code: Code
    target: Target
    storage: Storage
    arguments: Arguments
    warps: int
    alone: bool
    """One thread runs the whole role."""
    cluster: dict[Var, int]
    """The cluster's loops with their extents; the last varies fastest with the block's rank."""
    launch_registers: int
    """Registers per thread at launch, before `setmaxnreg`."""
    paired: bool
    """Neighbouring blocks form CTA pairs (`cta_group::2`)."""
    arrays: dict[str, Registers] = field(default_factory=dict)
    extrema: dict[str, Registers] = field(default_factory=dict)
    """For each register buffer loaded by `tcgen05.ld.red`, the partial row maxima."""
    written_at: dict[str, Expr] = field(default_factory=dict)
    """For each buffer in shared memory or TMEM, the address of the stage at the write cursor."""
    read_at: dict[str, Expr] = field(default_factory=dict)
    full_barrier: dict[str, Expr] = field(default_factory=dict)
    """For each shared buffer, the full barrier of the stage at the write cursor."""
    led: set[str] = field(default_factory=set)
    """The buffers whose full barrier is in the leader of the CTA pair."""
    takes_over: Callable[[Expr, Evaluate], Expr | None] | None = None
    """Computes those subexpressions of a task that its instruction has a form for, and gives None for the others."""

    @property
    def warp(self) -> Var:
        return warp_index(self.warps)

    @property
    def thread(self) -> Expr:
        return self.warp * WARP_SIZE + LANE

    @property
    def rank(self) -> Expr:
        """The block's rank in its cluster."""
        return BLOCK % math.prod(self.cluster.values())

    def stage(self, name: str, writing: bool) -> Expr:
        return self.written_at[name] if writing else self.read_at[name]

    def register(self, buffer: str, number: int) -> Load:
        return element(self.arrays[buffer], number)

    def declare(self, name: str) -> None:
        dtype, count = self.storage.buffers[name].dtype, len(self.storage.registers[name].registers)
        if name in self.storage.packed:
            dtype, count = "uint32", self.storage.words(name)
        self.arrays[name] = self.code.array(name, "uint16" if is_narrow(dtype) else dtype, count)

    def global_address(self, access: Load, contiguous: bool = False) -> Expr:
        strides: list[Expr | int] = [stride_of(access.buffer, d) for d in range(len(access.indices))]
        strides[-1:] = [1] if contiguous else strides[-1:]
        terms = ((index * stride, size_of(access.dtype)) for index, stride in zip(access.indices, strides, strict=True))
        return address_of(access.buffer) + weighted_sum(terms)

    @contextmanager
    def one_thread(self, of_each_warp: bool = False) -> Iterator[None]:
        warp = TRUE if self.alone or of_each_warp else equal(self.warp, 0)
        with self.code.when(warp), self.code.when(TRUE if self.alone else ELECTED):
            yield
