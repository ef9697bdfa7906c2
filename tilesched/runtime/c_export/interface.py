"""What a caller sees of one kernel: its struct of arguments, and its two functions."""

from dataclasses import dataclass
from functools import cached_property

from tilesched.ir.dtypes import is_packed, packing
from tilesched.ir.expr import Var
from tilesched.ir.signature import Signature, Tensor
from tilesched.runtime.c_export.syntax import comment, lines, stems

_FLOATS = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Interface:
    name: str
    prefix: str
    stem: str
    signature: Signature
    targets: str

    @property
    def struct(self) -> str:
        return f"{self.prefix}_{self.stem}_args"

    @cached_property
    def tensor_fields(self) -> list[tuple[str, str]]:
        """For each input and then each output, the fields of its address and strides. An update has its input's."""
        inputs, updated = len(self.signature.inputs), self.signature.updated
        names = stems([tensor.name for tensor in (*self.signature.inputs, *self.signature.outputs)])
        sides = ["out" if n >= inputs else "inout" if n in updated.values() else "in" for n in range(len(names))]
        fields = [(f"{side}_{name}", f"strides_{name}") for side, name in zip(sides, names, strict=True)]
        return [fields[updated.get(n - inputs, n)] for n in range(len(fields))]

    @cached_property
    def variable_fields(self) -> dict[Var, str]:
        variables = self.signature.variables
        pairs = zip(variables, stems([variable.name for variable in variables]), strict=True)
        return {variable: f"{'dim' if variable.kind == 'size' else 'scalar'}_{stem}" for variable, stem in pairs}

    def _prototypes(self) -> tuple[str, str]:
        start = f"{self.prefix}_status {self.prefix}_{self.stem}"
        common = f"const {self.prefix}_module *module, const {self.struct} *args,\n    "
        return (
            f"{start}_query({common}{self.prefix}_call_info *info)",
            f"{start}_launch({common}void *workspace, size_t workspace_bytes, struct CUstream_st *stream)",
        )

    def declarations(self) -> str:
        tensors: dict[tuple[str, str], Tensor] = {}
        for pair, tensor in zip(self.tensor_fields, (*self.signature.inputs, *self.signature.outputs), strict=True):
            tensors.setdefault(pair, tensor)
        fields = [
            f"{'const ' if data.startswith('in_') else ''}void *{data}; {comment(_described(tensor))}"
            for (data, _), tensor in tensors.items()
        ]
        fields += [
            f"{_FLOATS.get(variable.dtype, 'int64_t')} {field}; {comment(variable.name)}"
            for variable, field in self.variable_fields.items()
        ]
        fields += [f"const int64_t *{strides};" for _, strides in tensors]
        title = comment(f"{self.name}, for {self.targets}")
        query, launch = self._prototypes()
        return f"{title}\ntypedef struct {self.struct} {lines(fields)} {self.struct};\n\n{query};\n{launch};\n"

    def definitions(self, index: int) -> str:
        query, launch = self._prototypes()
        return (
            f"{query} {{\n    return query_kernel(module, {index}, args, info);\n}}\n\n"
            f"{launch} {{\n    return launch_kernel(module, {index}, args, workspace, workspace_bytes, stream);\n}}\n"
        )


def _described(tensor: Tensor) -> str:
    return f"{tensor}, packed {packing(tensor.dtype)}" if is_packed(tensor.dtype) else str(tensor)
