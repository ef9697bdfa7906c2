"""`Operator`: what to compute, with nothing about how."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilesched.errors import DeclarationError
from tilesched.frontend.stages import Definition, assemble, check_storable, rebuild, whole_axis
from tilesched.ir.dtypes import INDEX_TYPES, arithmetic_type, is_known, is_narrow, is_tuple
from tilesched.ir.expr import Expr, Var, all_of, const, inside, unwrapped
from tilesched.ir.predicates import conjuncts
from tilesched.ir.printer import show_program
from tilesched.ir.program import FOLDS, Axis, Program, Store, identity
from tilesched.ir.reducer import Reducer
from tilesched.ir.rewrite import rewrite
from tilesched.ir.scans.cycles import declared_operations
from tilesched.ir.scans.folds import misplaced_scan
from tilesched.ir.serialize import ExprTable, read_table
from tilesched.ir.signature import Signature, Tensor
from tilesched.ir.text import encodable


class Operator:
    """The TE graph from `inputs` to `outputs`. Profilers and logs show `name`, by default the first output's.

    `tf32` permits tensor cores to multiply float32 inputs with 10 bits of mantissa. `deterministic=False` permits
    float sums by atomics, whose last bits vary from run to run. `updates` maps an output to the input in whose memory
    it lives: a kernel then updates that input in place, and returns it. `fast_accum` permits tensor cores to add up
    8-bit floats without promotion to float32.
    """

    program: Program
    name: str
    tensor_names: dict[Any, str]
    """The name of each TE tensor; repeated names get a number."""

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        name: str | None = None,
        tf32: bool = False,
        deterministic: bool = True,
        updates: Mapping[Any, Any] | None = None,
        fast_accum: bool = False,
    ) -> None:
        from tilesched.frontend.graph import read_graph  # only declaring needs TVM

        for keyword, value in (("tf32", tf32), ("deterministic", deterministic), ("fast_accum", fast_accum)):
            if value not in (True, False):
                raise DeclarationError(f"Operator: {keyword} must be True or False, not {value!r}.")
        program, self.tensor_names = read_graph(inputs, outputs, bool(tf32), bool(deterministic), updates)
        self.program = replace(program, signature=replace(program.signature, fast_accum=bool(fast_accum)))
        self.name = encodable(name or self.signature.outputs[0].name)

    @classmethod
    def _of(cls, program: Program, name: str) -> Operator:
        operator = cls.__new__(cls)
        operator.program, operator.name, operator.tensor_names = program, name, {}
        return operator

    @property
    def signature(self) -> Signature:
        return self.program.signature

    def at(self, sizes: Mapping[str, int]) -> Operator:
        """This operator with constants for the symbolic extents named."""
        values = {variable: const(value, variable.dtype) for variable, value in self.signature.named(sizes).items()}
        return self._of(rebuild(self.program, values), self.name) if values else self

    @cached_property
    def key(self) -> str:
        """A digest of the structure, whatever the tensors, axes and variables are called."""
        return _digest(self.program)

    @cached_property
    def workload_key(self) -> str:
        """The `key` under which logs hold its trials. It leaves out where int32 and int64 arithmetic wraps, and the
        declared types of reductions: the first logs have neither, and the same schedules suit either way."""
        body = tuple(op.changed(lambda e: rewrite(e, lambda x: unwrapped(x, INDEX_TYPES))) for op in self.program.body)
        buffers = tuple(replace(buffer, declared=None) for buffer in self.program.buffers)
        return _digest(replace(self.program, body=body, buffers=buffers))

    def to_json(self) -> dict[str, Any]:
        table = ExprTable()

        def tensor(t: Tensor) -> dict[str, Any]:
            return {"name": t.name, "dtype": t.dtype, "shape": [table.add(extent) for extent in t.shape]}

        inputs = [tensor(t) for t in self.signature.inputs]
        stages = [
            tensor(self.program.by_name[op.name])
            | {
                "axes": [[axis.var.name, table.add(axis.start), table.add(axis.size)] for axis in op.axes],
                "value": table.add(op.value),
                "combiner": table.add(op.combiner.result) if isinstance(op.combiner, Reducer) else op.combiner,
            }
            | ({"declared": declared} if (declared := self.program.by_name[op.name].declared) else {})
            | ({"store": [table.add(e) for e in op.store.expressions]} if op.store else {})
            for op in declared_operations(self.program)
        ]
        outputs = [t.name for t in self.signature.outputs]
        data: dict[str, Any] = {
            "name": self.name,
            "inputs": inputs,
            "stages": stages,
            "outputs": outputs,
            "expressions": table.rows,
        }
        # Defaults are left out, since logs hold the keys of operators without these entries.
        data |= {"tf32": True} if self.signature.tf32 else {}
        data |= {"fast_accum": True} if self.signature.fast_accum else {}
        data |= {"updates": [list(pair) for pair in self.signature.updates]} if self.signature.updates else {}
        return data if self.signature.deterministic else data | {"deterministic": False}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Operator:
        try:
            table = read_table(data["expressions"])

            def tensor(entry: Mapping[str, Any]) -> Tensor:
                if not is_known(str(entry["dtype"])):
                    raise ValueError(f"unknown dtype {entry['dtype']!r}")
                return Tensor(encodable(entry["name"]), tuple(table[n] for n in entry["shape"]), entry["dtype"])

            stages = {}
            for entry in data["stages"]:
                result, combiner, declared = tensor(entry), entry["combiner"], entry.get("declared")
                if declared is not None and not is_narrow(declared):
                    raise ValueError(f"unknown dtype {declared!r}")
                check_storable(result)
                combiner = Reducer(table[combiner]) if isinstance(combiner, int) else combiner
                if combiner not in (None, *FOLDS):
                    neutral = identity(combiner, result.dtype)  # rejects an unknown one
                    if neutral.dtype != arithmetic_type(result.dtype):
                        raise ValueError(f"the reducer of {result.name} does not give {result.dtype}")
                axes = [
                    whole_axis(
                        encodable(name), table[start], table[size], d >= len(result.shape) and "store" not in entry
                    )
                    for d, (name, start, size) in enumerate(entry["axes"])
                ]
                store = _store(result, axes, [table[n] for n in entry["store"]]) if "store" in entry else None
                if store and (combiner or entry["name"] not in dict(data["updates"])):
                    raise ValueError(f"{result.name} stores only its changes, but is no elementwise update")
                stages[result.name] = Definition(result, tuple(axes), table[entry["value"]], combiner, declared, store)
            outputs = [stages[encodable(name)].tensor for name in data["outputs"]]
            tf32, deterministic = data.get("tf32") is True, data.get("deterministic") is not False
            updates = [(encodable(output), encodable(source)) for output, source in data.get("updates", ())]
            program = assemble(
                [*map(tensor, data["inputs"])],
                outputs,
                [*stages.values()],
                tf32,
                deterministic,
                updates,
                data.get("fast_accum") is True,
            )
            if fault := misplaced_scan(program):
                raise ValueError(fault)
            if any(is_tuple(t.dtype) for t in (*program.signature.inputs, *outputs)):
                raise ValueError("an input or an output is a tuple")
            return cls._of(program, encodable(data["name"]))
        except (LookupError, TypeError, ValueError) as error:
            raise DeclarationError(f"Not a serialised operator ({type(error).__name__}: {error}).") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator.from_json, (self.to_json(),)

    def __str__(self) -> str:
        return show_program(self.program)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, tensors)) for tensors in (self.signature.inputs, self.signature.outputs))
        text = f"{self.name}({inputs}) -> {outputs}" + (", with tf32" if self.signature.tf32 else "")
        text += ", with fast_accum" if self.signature.fast_accum else ""
        text += "".join(f", {output} updates {source}" for output, source in self.signature.updates)
        return text if self.signature.deterministic else f"{text}, not deterministic"


def _store(result: Tensor, axes: Sequence[Axis], expressions: Sequence[Expr]) -> Store:
    """A partial store from its indices and then its condition. It stays inside `result`, whatever a file says."""
    *indices, when = expressions
    own = {axis.var: axis.size for axis in axes}
    moved = (pair for pair in zip(indices, result.shape, strict=True) if pair not in own.items())
    missing = [test for x, extent in moved for test in conjuncts(inside([x], [extent])) if test not in conjuncts(when)]
    return Store(tuple(indices), all_of([when, *missing]), tuple(own.values()), partial=True)


def _digest(program: Program) -> str:
    numbered: dict[Var, Expr] = {
        v: Var(f"v{n}", v.kind, v.dtype, v.least, v.greatest) for n, v in enumerate(program.signature.variables)
    }
    anonymous = Operator._of(rebuild(program, numbered, anonymous=True), "")
    return hashlib.sha256(json.dumps(anonymous.to_json()).encode()).hexdigest()[:20]
