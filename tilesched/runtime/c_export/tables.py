"""Kernels as constant data in C. Each initializer follows its struct in `parts/plan.h`."""

import base64
import struct
from collections.abc import Iterable, Mapping, Sequence

from tilesched.errors import BundleError
from tilesched.ir.dtypes import BITS, is_float, is_packed, size_of
from tilesched.ir.expr import Expr, Var
from tilesched.ir.signature import Signature, Tensor
from tilesched.runtime.architecture import (
    PORTABLE_CLUSTER,
    USUAL_SHARED_BYTES,
    architecture,
    shared_limit,
    sparsity_version,
)
from tilesched.runtime.c_export.formulas import function
from tilesched.runtime.c_export.interface import Interface
from tilesched.runtime.c_export.syntax import braces, comment, lines, string
from tilesched.runtime.plan import Launch, Plan, Scalar, TensorMap, Variant, address_of, stride_of

_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_SCALAR_KINDS = {"int32": "INT32", "int64": "INT64", "float32": "FLOAT", "float64": "FLOAT"}
_LIMITS = "VALUES NUMBERS DIMENSIONS ARGUMENTS VARIANTS PARAMETERS TENSOR_MAPS".split()
_CAPABILITIES = [(major, minor) for major in range(8, 20) for minor in range(10)]
_WORDS_IN_A_ROW = 6

Slots = Mapping[Var, int]
Compiled = tuple[Plan, tuple[int, int]]
"""A plan, and the CUDA release that compiled it."""


class Tables:
    """Collects definitions, of which equal ones are shared, and the sizes of the arrays that a call needs."""

    def __init__(self) -> None:
        self._definitions: dict[tuple[str, str], str] = {}
        self._limits = dict.fromkeys(_LIMITS, 1)
        self._kernels: list[str] = []
        self._images: dict[tuple[int, str], int] = {}
        self._functions = 0

    def source(self) -> str:
        constants = {f"MOST_{name}": value for name, value in self._limits.items()} | {
            "KERNEL_COUNT": len(self._kernels),
            "IMAGE_COUNT": max(len(self._images), 1),
            "FUNCTION_COUNT": max(self._functions, 1),
            "PORTABLE_CLUSTER": PORTABLE_CLUSTER,
            "USUAL_SHARED_BYTES": USUAL_SHARED_BYTES,
        }
        return "\n\n".join(
            [
                f"enum {lines(f'{name} = {value},' for name, value in constants.items())};",
                f"static const Gpu gpus[] = {lines(f'{row},' for row in _gpus())};",
                *(f"static {kind} {name}{rest}" for (kind, rest), name in self._definitions.items()),
                f"static const Kernel kernels[] = {lines(self._kernels)};\n",
            ]
        )

    def add(self, interface: Interface, compiled: Sequence[Compiled]) -> None:
        """Add a kernel, given its plan for each target."""

        def field(name: str) -> str:
            return f"offsetof({interface.struct}, {name})"

        signature = interface.signature
        inputs, tensors = len(signature.inputs), (*signature.inputs, *signature.outputs)
        slots = self._slots({variable: n for n, variable in enumerate(signature.variables)}, tensors)
        variables = [
            braces(string(v.name), field(name), size_of(v.dtype) if is_float(v.dtype) else 0, v.least, v.greatest)
            for v, name in interface.variable_fields.items()
        ]
        launches = (launch for plan, _ in compiled for variant in plan.variants for launch in variant.launches)
        used = {name for launch in launches for name in launch.tensors} | {t.name for t in signature.outputs}
        arguments = [
            braces(self._tensor(t, slots), *map(field, own), t.name in used, signature.updated.get(n - inputs, -1))
            for n, (t, own) in enumerate(zip(tensors, interface.tensor_fields, strict=True))
        ]
        self._need("ARGUMENTS", len(arguments))
        plans = [self._plan(plan, cuda, slots) for plan, cuda in sorted(compiled, key=_merit, reverse=True)]
        row = braces(
            string(interface.name),
            string(interface.targets),
            *self._counted("Variable", variables),
            inputs,
            *self._counted("Argument", arguments),
            *self._counted("Plan", plans),
        )
        self._kernels.append(f"{row},")

    def _need(self, limit: str, count: int) -> None:
        self._limits[limit] = max(self._limits[limit], count)

    def _define(self, kind: str, stem: str, rest: str) -> str:
        return self._definitions.setdefault((kind, rest), f"{stem}{len(self._definitions)}")

    def _array(self, element: str, rows: Sequence[str], stem: str = "table") -> str:
        if not rows:
            return "NULL"
        return self._define(f"{element} const", stem, f"[] = {lines(f'{row},' for row in rows)};")

    def _counted(self, element: str, rows: Sequence[str]) -> tuple[int, str]:
        return len(rows), self._array(element, rows, f"{element.lower()}s")

    def _formulas(self, expressions: Sequence[Expr], slots: Slots) -> str:
        self._need("NUMBERS", len(expressions))
        return self._define("void", "formulas", function(expressions, slots))

    def _bytes(self, data: bytes, stem: str) -> str:
        """As words, which are aligned and compile faster than bytes. Zeros follow, so PTX is a string."""
        words = [f"{word:#x}" for (word,) in struct.iter_unpack("<Q", data + bytes(8 - len(data) % 8))]
        rows = [",".join(words[n : n + _WORDS_IN_A_ROW]) for n in range(0, len(words), _WORDS_IN_A_ROW)]
        return self._array("uint64_t", rows, stem)

    def _slots(self, earlier: Slots, tensors: Iterable[Tensor]) -> Slots:
        slots = dict(earlier)
        for tensor in tensors:
            for variable in (address_of(tensor.name), *(stride_of(tensor.name, d) for d in range(len(tensor.shape)))):
                slots[variable] = len(slots)
        self._need("VALUES", len(slots))
        return slots

    def _tensor(self, tensor: Tensor, slots: Slots) -> str:
        self._need("DIMENSIONS", rank := len(tensor.shape))
        stored_as = string("uint8" if is_packed(tensor.dtype) else tensor.dtype)
        slot, shape = slots[address_of(tensor.name)], self._formulas(tensor.shape, slots)
        return braces(string(tensor.name), stored_as, BITS[tensor.dtype], rank, slot, shape)

    def _conditions(self, conditions: Sequence[tuple[Expr, str]], slots: Slots) -> str:
        words = self._array("const char *", [string(words) for _, words in conditions], "words")
        return braces(len(conditions), self._formulas([condition for condition, _ in conditions], slots), words)

    def _plan(self, plan: Plan, cuda: tuple[int, int], slots: Slots) -> str:
        target = architecture(plan.target)
        names = (name for variant in plan.variants for launch in variant.launches for name in launch.instructions)
        self._need("VARIANTS", len(plan.variants))
        row = braces(
            10 * target.capability[0] + target.capability[1],
            f"'{target.suffix}'" if target.suffix else 0,
            any("fp4" in name and "tcgen05" in name for name in names),
            plan.shared_bytes,
            1000 * cuda[0] + 10 * cuda[1],
            self._conditions(plan.signature.requirements, slots),
            *self._counted("Variant", [self._variant(plan, variant, slots) for variant in plan.variants]),
        )
        return f"{comment(plan.target)} {row}"

    def _variant(self, plan: Plan, variant: Variant, outer: Slots) -> str:
        slots = self._slots(outer, variant.workspaces)
        extents = {variable.name: slots[variable] for variable in plan.signature.variables if variable.kind == "size"}
        return braces(
            self._conditions(variant.guards, slots),
            *self._counted("TunedSize", [braces(extents[name], max(size, 1)) for name, size in variant.sizes]),
            *self._counted("Hazard", _hazards(plan.signature, variant)),
            *self._counted("Tensor", [self._tensor(tensor, slots) for tensor in variant.workspaces]),
            self._formulas([variant.arena.size, *variant.arena.offsets], slots),
            *self._counted("Launch", [self._launch(plan, launch, slots) for launch in variant.launches]),
        )

    def _launch(self, plan: Plan, launch: Launch, slots: Slots) -> str:
        numbers, parameters = [launch.clusters], []
        for parameter in launch.parameters:
            match parameter:
                case None:
                    parameters.append(braces("BLOCKS", "NULL"))
                case TensorMap():
                    numbers += [*reversed(parameter.extents), *reversed(parameter.strides)]
                    parameters.append(braces("TENSOR_MAP", self._array("TensorMap", [_map(parameter, slots)], "map")))
                case Scalar(value, dtype):
                    if dtype not in _SCALAR_KINDS or (
                        (is_float(dtype) or is_float(value.dtype)) and dtype != value.dtype
                    ):
                        raise BundleError(
                            f"{launch.title} has a parameter of {dtype}, which the generated C cannot pass"
                        )
                    numbers.append(value)
                    parameters.append(braces(_SCALAR_KINDS[dtype], "NULL"))
        self._need("PARAMETERS", len(parameters))
        self._need("TENSOR_MAPS", sum(isinstance(parameter, TensorMap) for parameter in launch.parameters))
        self._functions += 1
        return braces(
            string(launch.symbol),
            self._bytes(base64.b64decode(launch.cubin), "cubin"),
            "NULL" if architecture(plan.target).suffix else self._bytes(launch.ptx.encode(), "ptx"),
            self._images.setdefault((len(self._kernels), launch.cubin), len(self._images)),
            self._functions - 1,
            launch.threads,
            launch.cluster,
            launch.shared_bytes,
            launch.persistent,
            launch.overlaps,
            *self._counted("Parameter", parameters),
            self._formulas(numbers, slots),
        )


def _merit(compiled: Compiled) -> tuple[int, tuple[int, int]]:
    target = architecture(compiled[0].target)
    return ("", "f", "a").index(target.suffix), target.capability


def _gpus() -> list[str]:
    """The capabilities that differ from the default, and then the default."""
    rows = {10 * x[0] + x[1]: (shared_limit(x), sparsity_version(x)) for x in [*_CAPABILITIES, (0, 0)]}
    return [braces(capability, *row) for capability, row in rows.items() if row != rows[0] or not capability]


def _hazards(signature: Signature, variant: Variant) -> list[str]:
    places = {tensor.name: n for n, tensor in enumerate((*signature.inputs, *signature.outputs))}
    return [
        braces(places[output], places[source], string(why) if why else "NULL")
        for output, source, why in variant.hazards
        if source in places
    ]


def _map(recipe: TensorMap, slots: Slots) -> str:
    kind = "FLOAT32" if recipe.floats else _MAP_TYPES[recipe.element]
    kind = f"16U{recipe.padded_bits:d}_ALIGN16B" if recipe.padded_bits else kind
    lower, upper, steps = zip(*reversed(recipe.slides), strict=True) if recipe.slides else ((0,), (0,), (1, 1, 1))
    return braces(
        slots[address_of(recipe.tensor)],
        len(recipe.extents),
        recipe.element,
        recipe.padded_bits,
        f"CU_TENSOR_MAP_DATA_TYPE_{kind}",
        f"CU_TENSOR_MAP_SWIZZLE_{f'{recipe.swizzle:d}B' if recipe.swizzle else 'NONE'}",
        bool(recipe.slides),
        braces(*reversed(recipe.box)),
        braces(1, *steps, 1),
        braces(*lower),
        braces(*upper),
    )
