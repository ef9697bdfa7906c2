"""Plans whose code is only a label, for what no small operator compiles to."""

import base64

import tilesched as ts
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import ONE, Var, const, equal, less, wrap
from tilesched.ir.signature import Signature, Tensor
from tilesched.runtime.architecture import architecture
from tilesched.runtime.plan import Launch, Plan, Scalar, TensorMap, Variant, address_of, stride_of

M, N = (Var(name, "size", INDEX, 0, 2**31 - 1) for name in "mn")


def tensor(name, *shape, dtype="float32"):
    return Tensor(name, tuple(map(wrap, shape)), dtype)


def passing(*tensors):
    """Parameters for the addresses and strides."""
    own = ((address_of(t.name), *(stride_of(t.name, d) for d in range(len(t.shape)))) for t in tensors)
    return tuple(Scalar(variable, "int64") for variables in own for variable in variables)


def launch(label, parameters=(), clusters=ONE, cluster=1, shared=0, persistent=False, instructions=(), overlaps=True):
    code = f"// release 13.2 {label}", base64.b64encode(f"<cubin {label}>".encode()).decode()
    return Launch(
        "made_up", 64, cluster, shared, clusters, persistent, parameters, instructions, 0, 0, "", *code, 0, overlaps
    )


def variant(*launches, guards=(), workspaces=(), **others):
    return Variant(guards, workspaces, launches, (), **others)


def kernel(signature, *variants, target="sm_90a"):
    return ts.Kernel(Plan("made_up", target, architecture(target).capability, signature, variants))


X, Y = tensor("X", M, N), tensor("Y", M, N)
COPY = Signature((X,), (Y,), (M, N))


def for_targets(name, *targets, **options):
    return [kernel(COPY, variant(launch(f"{name} {t}", passing(X, Y), **options)), target=t) for t in targets]


def tuned():
    """Variants for three sizes, of which one has a guard, and no plain one."""
    guards = [(), ((equal(N % 2, 0), "n is even"),), ()]
    variants = (
        variant(launch(f"tuned {m}"), guards=((less(N, 1000), "n is below 1,000"), *own), sizes=(("m", m), ("n", 8)))
        for m, own in zip((4, 9, 4096), guards, strict=True)
    )
    return kernel(COPY, *variants)


def grids():
    """Oversized clusters and shared memory, persistent grids, an empty grid, and numbers that outgrow their types."""
    launches = (
        launch("large", (None,), M, cluster=16, shared=300_000, persistent=True),
        launch("persistent", (None,), M, shared=1001, persistent=True, overlaps=False),
        launch(
            "sometimes",
            (None, Scalar(N * 4 - 9, "int32"), Scalar(const(-0.1, "float32"), "float32")),
            M // 8,
            cluster=16,
        ),
    )
    return kernel(COPY, variant(*launches), target="sm_107a")


def packed():
    """Types of 4 and 6 bits, an input that nothing reads, a requirement, and tensor maps of every other kind."""
    A, B = tensor("A", M, N, dtype="float4_e2m1fn"), tensor("B", M, N, dtype="float6_e2m3fn")
    maps = (
        TensorMap("A", 1, (M, N), (stride_of("A", 0) // 2,), (8, 128), 128, padded_bits=4),
        TensorMap("B", 1, (M, N), (stride_of("B", 0) * 3 // 4,), (8, 128), 64, padded_bits=6),
        TensorMap("Y", 4, (M, N), (stride_of("Y", 0) * 4,), (8, 8), 32, floats=True),
        *(TensorMap("Y", size, (M * N,), (), (16,), 0) for size in (1, 4, 8)),
    )
    signature = Signature((A, B, tensor("unread", M)), (Y,), (M, N), ((less(M, 10**6), "an index is out of bounds"),))
    return kernel(signature, variant(launch("packed", (*maps, *passing(A, B)))), target="sm_100f")


def updating():
    """Z updates X. Y may be W, and must not be X."""
    W, Z = tensor("W", M, N), tensor("Z", M, N)
    hazards = ("Y", "W", ""), ("Y", "X", "a later launch reads it"), ("Z", "W", "other blocks read it")
    signature = Signature((X, W), (Y, Z), (M, N), updates=(("Z", "X"),))
    return kernel(signature, variant(launch("updating", passing(X, W, Y, Z)), hazards=hazards))


NAMES = [
    "a b",
    "a_b",
    "a-b",
    '"); abort(); ("',
    "*/ #error /*",
    "two\nlines\r\\",
    "what??/",
    "名前\u202e",
    "nul\0",
    "%s%n",
    "class",
    "errno",
    "load",
    "t",
    "9",
    "x" * 5000,
    "x" * 5001,
]


def named():
    """For each awkward name a kernel. The first also has tensors, variables and a guard with all those names."""
    variables = tuple(Var(name, "size", INDEX, 0, 9) for name in NAMES)
    inputs = tuple(tensor(f" {variable.name}", variable) for variable in variables)
    guards = tuple((less(variable, 9), variable.name) for variable in variables)
    signature = Signature(inputs, (tensor("out", 1),), variables)
    first = kernel(signature, variant(launch("named", passing(*inputs)), guards=guards))
    return {name: for_targets(n, "sm_90a") if n else first for n, name in enumerate([*NAMES, "\ud800"])}
