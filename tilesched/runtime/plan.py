"""A kernel as data: what to launch, and with which arguments, as expressions in the call's values."""

from dataclasses import dataclass
from functools import cache, cached_property

from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import ZERO, Expr, Var
from tilesched.ir.signature import Signature, Tensor
from tilesched.runtime.architecture import Capability, architecture, sparsity_version
from tilesched.runtime.arena import Arena, lay_out


@cache
def address_of(tensor: str) -> Var:
    return Var(tensor, "address", INDEX, 0, 2**62)


@cache
def stride_of(tensor: str, dimension: int) -> Var:
    """The variable for a tensor's stride, in elements."""
    return Var(f"{tensor}_stride{dimension}", "stride", INDEX, -(2**40), 2**40)


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`. Dimensions are in the tensor's order, the contiguous one last."""

    tensor: str
    element: int
    extents: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    """In bytes, for all dimensions but the last."""
    box: tuple[int, ...]
    swizzle: int
    floats: bool = False
    """The elements are float32, to which a reduction adds. Otherwise they are only bits."""
    padded_bits: int = 0
    """The elements have so many bits, 4 or 6, and each 16 of them are padded to 16 bytes as they are loaded."""
    slides: tuple[tuple[int, int, int], ...] = ()
    """For `cuTensorMapEncodeIm2col`, the two corners and the stride along each dimension of the image.

    The box is then pixels by channels.
    """


@dataclass(frozen=True)
class Scalar:
    value: Expr
    dtype: str


@dataclass(frozen=True)
class Launch:
    symbol: str
    threads: int
    cluster: int
    shared_bytes: int
    clusters: Expr
    """How many clusters (or blocks, without clusters) there is work for."""
    persistent: bool
    """Launch no more clusters than can be resident at once."""
    parameters: tuple[Scalar | TensorMap | None, ...]
    """None stands for the number of blocks launched."""
    instructions: tuple[str, ...]
    registers: int
    spilled_bytes: int
    source: str
    ptx: str
    cubin: str
    """In base 64."""
    tmem_columns: int = 0
    overlaps: bool = True
    """Programmatic dependent launch: the prologue overlaps the stream's previous kernel."""
    stage: str = ""
    """The last stage that it computes, if equal launches share its code, whose symbol is then named after none."""
    block_nanoseconds: Expr = ZERO
    """An estimate of one block's time, from its work. Zero if there is none."""

    @property
    def title(self) -> str:
        return f"{self.symbol} ({self.stage})" if self.stage else self.symbol

    @property
    def mma_instructions(self) -> tuple[str, ...]:
        """The tensor-core instructions among `instructions`."""
        return tuple(name for name in self.instructions if "mma" in name)

    @property
    def tensors(self) -> set[str]:
        """The tensors that it is given the address of, and so all that it can read or write."""
        scalars = (parameter.value for parameter in self.parameters if isinstance(parameter, Scalar))
        mapped = {parameter.tensor for parameter in self.parameters if isinstance(parameter, TensorMap)}
        return mapped | {var.name for value in scalars for var in value.variables if var.kind == "address"}


@dataclass(frozen=True)
class Variant:
    guards: tuple[tuple[Expr, str], ...]
    """Conditions on the call's values, each with its description for messages."""
    workspaces: tuple[Tensor, ...]
    launches: tuple[Launch, ...]
    warnings: tuple[str, ...]
    trace: str = ""
    """The schedule's trace, as JSON."""
    sizes: tuple[tuple[str, int], ...] = ()
    """The symbolic extents that this variant was tuned for, if the plan has variants for several sizes."""
    origin: str = ""
    """As `Kernel.origin`, for a variant that has `sizes`."""
    cuts: tuple[tuple[Tensor, str], ...] = ()
    """The tensors that are written before a launch boundary, each with the reason."""
    hazards: tuple[tuple[str, str, str], ...] = ()
    """Each output and input of one shape and dtype, with why they cannot be one array, or "" if they can."""

    @cached_property
    def in_place(self) -> frozenset[tuple[str, str]]:
        """The outputs and inputs that can be one array."""
        return frozenset((output, source) for output, source, why in self.hazards if not why)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block of any of its launches needs."""
        return max((launch.shared_bytes for launch in self.launches), default=0)

    @property
    def flaws(self) -> tuple[bool, int]:
        """Whether ptxas has warned of a loss of speed, as from serialised wgmma, and the bytes of registers spilled."""
        return any(x.startswith("ptxas") for x in self.warnings), sum(x.spilled_bytes for x in self.launches)

    @cached_property
    def arena(self) -> Arena:
        """Where the workspaces lie. Each is live from the first launch that is given it to the last."""
        lifetimes: dict[str, range] = {}
        for n, launch in enumerate(self.launches):
            for name in launch.tensors:
                lifetimes[name] = range(lifetimes[name].start if name in lifetimes else n, n + 1)
        return lay_out(self.workspaces, [lifetimes.get(t.name, range(0)) for t in self.workspaces], dict(self.sizes))


@dataclass(frozen=True)
class Plan:
    name: str
    target: str
    capability: tuple[int, int]
    signature: Signature
    variants: tuple[Variant, ...]
    """A call takes the first variant whose guards hold, trying those with the nearest `sizes` first."""
    evidence: str = ""
    """Whether the project's tests assembled, simulated or executed the kernel's instructions on this target."""

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block of any variant needs."""
        return max(variant.shared_bytes for variant in self.variants)

    def runs_on(self, device: Capability) -> bool:
        """Whether `device` runs the target's code. A 4-bit matmul also needs the target's sparsity version."""
        names = (name for variant in self.variants for launch in variant.launches for name in launch.instructions)
        alike = sparsity_version(self.capability) == sparsity_version(device)
        return architecture(self.target).runs_on(device) and (
            alike or not any("fp4" in x and "tcgen05" in x for x in names)
        )


RECORDS = (Plan, Variant, Launch, Scalar, TensorMap, Signature, Tensor)
