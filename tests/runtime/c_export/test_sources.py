"""The generated text: its formulas, its declarations of the driver, its names and its files."""

import ctypes
import random
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import tilesched as ts
from tests.runtime.c_export import made_up
from tests.runtime.c_export.compiling import CPP, DECLARATIONS, C, require_cuda_headers, run
from tests.runtime.test_bundle import COMMAND, DOUBLING, serve
from tests.support.checkout import BUNDLE
from tilesched.autotune.log import Record, append
from tilesched.autotune.workloads.registry import load_object, make_operator
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import Call, Const, Sum, Var, call, cast, select, wrap
from tilesched.runtime.c_export.formulas import function
from tilesched.runtime.c_export.syntax import stems
from tilesched.runtime.plan import Scalar

LEAST, GREATEST = -(2**63), 2**63 - 1
EXACT = {
    "mul": lambda a, b: a * b,
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "min": min,
    "max": max,
    "lt": lambda a, b: a < b,
    "eq": lambda a, b: a == b,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": lambda a: not a,
    "select": lambda condition, a, b: a if condition else b,
    "bitand": lambda a, b: a & b,
    "bitor": lambda a, b: a | b,
    "bitxor": lambda a, b: a ^ b,
    "shl": lambda a, b: ctypes.c_int64(a << b).value if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 63),
}


def exactly(e, values, seen):
    """In Python's integers. `seen` gets every intermediate result."""
    match e:
        case Const(value):
            result = value
        case Sum(terms, offset):
            result = sum(exactly(x, values, seen) * factor for x, factor in terms) + offset
        case Call("cast", (x,), dtype):
            result = exactly(x, values, seen)
            result = ctypes.c_int32(result).value if dtype == "int32" else result
        case Call(op, args):
            result = EXACT[op](*(exactly(x, values, seen) for x in args))
        case _:
            result = values[e]
    seen.append(result)
    return result


def test_formulas_are_exact_or_report_an_overflow(tmp_path):
    rng, leaves = random.Random(0), [Var(name, "scalar", INDEX, LEAST, GREATEST) for name in "abc"]

    def condition(depth):
        a, b = (call(rng.choice(["lt", "le", "eq", "ne"]), number(depth), number(depth)) for _ in range(2))
        return rng.choice([a, call("and", a, b), call("or", a, b)])

    def number(depth):
        if not depth:
            return rng.choice([*leaves, *leaves, wrap(rng.choice([-3, 2, 7, 128, 2**40]))])
        op = rng.choice("add sub mul mul floordiv mod min max select cast bitand bitor bitxor shl shr".split())
        a, b = number(depth - 1), number(rng.randrange(depth))
        if op == "cast":
            return cast(INDEX, cast("int32", a))
        return select(condition(depth - 1), a, b) if op == "select" else call(op, a, b)

    a, b, c = leaves
    wide = [(a + 127) // 128, call("lt", a, b), call("lt", a * b, wrap(2**70)), a * b % c]  # these never overflow
    expressions = [*wide, a * b * c * a, *(number(3) for _ in range(80))]
    slots = {variable: n for n, variable in enumerate(leaves)}
    helpers = (DECLARATIONS.parent / "plan.h").read_text().partition("/* Computes")[0]
    functions = "\n".join(f"void f{n}{function([e], slots)}" for n, e in enumerate(expressions))
    (tmp_path / "f.c").write_text(f"#include <stdbool.h>\n#include <stdint.h>\n{helpers}{functions}\n")
    run(
        *C,
        "-fsanitize=undefined",
        "-fsanitize-undefined-trap-on-error",
        "-shared",
        "-fPIC",
        "f.c",
        "-of.so",
        cwd=tmp_path,
    )
    library, overflows = ctypes.CDLL(str(tmp_path / "f.so")), 0
    for _ in range(60):
        values = [
            rng.choice([0, -1, rng.randint(-70, 70), rng.randint(-70, 70), 2**32 + 1, LEAST, GREATEST]) for _ in "abc"
        ]
        for n, e in enumerate(expressions):
            out, overflow, seen = ctypes.c_int64(), ctypes.c_bool(), []
            library[f"f{n}"]((ctypes.c_int64 * 3)(*values), ctypes.byref(out), ctypes.byref(overflow))
            expected = exactly(e, dict(zip(leaves, values, strict=True)), seen)
            overflows += overflow.value
            if overflow:
                assert e not in wide and not all(LEAST <= x <= GREATEST for x in seen), (n, values)
            else:
                assert out.value == expected, (n, values)
    assert overflows > 20


def test_the_drivers_declarations_are_those_of_cuda_h(tmp_path):
    """The export's own are renamed, and compiled beside NVIDIA's."""
    text = DECLARATIONS.read_text()
    own = re.sub(r"\b(CU|cu)(?!DA_VERSION)", r"own_\1", text).replace("CUDA_VERSION", "NEVER")
    fields = {
        "CUtensorMap": "opaque",
        "CUlaunchAttribute": "id value value.clusterDim.x value.clusterDim.y value.clusterDim.z "
        "value.programmaticStreamSerializationAllowed",
        "CUlaunchConfig": "gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes hStream "
        "attrs numAttrs",
    }
    claims = [f"(int){name} == (int)own_{name}" for name in re.findall(r"(CU\w+) = ", text)]
    types = {*re.findall(r"\bCU[a-z]\w+", text)}
    claims += [f"{f}({t}) == {f}(own_{t})" for t in types if not t.endswith("_st") for f in ("sizeof", "alignof")]
    for struct, field in ((struct, field) for struct, names in fields.items() for field in names.split()):
        claims.append(f"offsetof({struct}, {field}) == offsetof(own_{struct}, {field})")
        claims.append(f"sizeof({struct}().{field}) == sizeof(own_{struct}().{field})")
    assert len(claims) > 80
    # C++ refuses a second declaration of a C function with other parameters.
    prototypes = "".join(re.findall(r"^CUresult cu[^;]+;", text, re.M))
    oversized = (
        "#if CUDA_VERSION >= 13040\nstatic_assert(CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE == (int)SHARED_MEMORY_MODE);\n"
        "static_assert(CU_SHARED_MEMORY_MODE_ALLOW_OVERSIZED_SHARED_MEMORY == (int)ALLOW_OVERSIZED);\n#endif"
    )
    lines = ["#include <cuda.h>", '#include "model.c"', own, f'extern "C" {{ {prototypes} }}', oversized]
    (tmp_path / "check.cpp").write_text("\n".join([*lines, *(f"static_assert({claim});" for claim in claims)]))
    ts.export_c(BUNDLE, tmp_path / "model.c", targets=["h100"])
    run(*CPP, "-fsyntax-only", "-isystem", require_cuda_headers(), "check.cpp", cwd=tmp_path)


def test_a_name_keeps_its_identifier_whatever_joins_it():
    found = stems(names := ["a b", "a_b", "a-b", "名", "ok?"])
    assert len(set(found)) == 5 and (found[1], found[4]) == ("a_b", "ok")
    assert stems(names[::-1]) == found[::-1]
    assert stems(["a b", "a_b", found[0]])[1:] == ["a_b", found[0]]


def small(name="k"):
    return {name: made_up.for_targets(name, "sm_90a")}


def test_only_an_export_is_overwritten(tmp_path):
    for name in ("mine.c", "mine.h"):
        (mine := tmp_path / name).write_text("int main;")
        with pytest.raises(ts.BundleError, match=f"{name} exists and is not from an export"):
            ts.export_c(small(), tmp_path / "mine.c")
        assert [*tmp_path.iterdir()] == [mine] and mine.read_text() == "int main;"
        mine.unlink()
    ts.export_c(small("old"), source := tmp_path / "7b model.c")
    old = source.with_suffix(".h").read_text()
    ts.export_c(small("new"), source)
    assert "ts_7b_model_new_launch" in source.read_text() and len([*tmp_path.iterdir()]) == 2
    source.with_suffix(".h").write_text(old)
    assert "from another export" in run(*C, "-E", source, cwd=tmp_path, status=1)


def test_what_cannot_be_exported_writes_nothing(tmp_path):
    def with_parameter(value, dtype):
        return {"k": made_up.kernel(made_up.COPY, made_up.variant(made_up.launch("", (Scalar(value, dtype),))))}

    (first,), (other,) = (made_up.for_targets("", target) for target in ("sm_90a", "sm_80"))
    other = ts.Kernel(replace(other.plan, signature=replace(made_up.COPY, variables=(made_up.N, made_up.M))))
    root = call("sqrt", cast("float32", made_up.M))
    for kernels, name, options, message in (
        (with_parameter(root, "float32"), "a.c", {}, r"'k' cannot be exported as C: .* sqrt\(float32\(m\)\)"),
        (with_parameter(made_up.M, "int8"), "a.c", {}, "a parameter of int8"),
        ({"k": [first, other]}, "a.c", {}, "its targets differ in their tensors or variables"),
        ({}, "a.c", {}, "takes kernels by name"),
        (small(), "a.h", {}, "Name the C source as in model.c"),
        (small(), 'a".c', {}, "could not be named in an #include"),
        (small(), "absent/a.c", {}, "there is no folder"),
        (small(), "a.c", {"prefix": "a;b"}, "The prefix must be a C name"),
        (small(), "a.c", {"targets": ["b200"]}, "not for sm_100a"),
    ):
        with pytest.raises(ts.BundleError, match=message):
            ts.export_c(kernels, tmp_path / name, **options)
    assert not [*tmp_path.iterdir()]


def test_a_serving_install_converts_a_bundle(tmp_path):
    text = serve(COMMAND, "export", BUNDLE, "--as", "c", "-o", tmp_path / "a.cc", "--prefix", "llm", "--target", "b300")
    assert "sm_100f" in text and "sm_90a" not in text
    header = (tmp_path / "a.h").read_text()
    assert "/* proj, for sm_100f */" in header and "llm_double_launch" in header and "model_" not in header


def test_the_command_takes_logs(tmp_path, monkeypatch, capfd):
    def export(*words, status):
        monkeypatch.setattr(sys, "argv", ["tilesched", "export", *map(str, words)])
        with pytest.raises(SystemExit) as leaving, warnings.catch_warnings():
            ts.main()
        assert leaving.value.code == status
        return "".join(capfd.readouterr())

    monkeypatch.chdir(tmp_path)
    Path("ops.py").write_text(DOUBLING)
    load_object("ops.py:rule")(s := ts.Schedule(make_operator("ops.py:double", {"rows": 64}), "sm_90a"))
    append("a.jsonl", [Record(s.operator, "sm_90a", s.trace.to_json(), "ok", "stand-in", 1e-6)])
    assert "header: model.h" in export("a.jsonl", "-o", "model.c", status=0)
    assert "model_double_launch" in Path("model.h").read_text()
    assert "Name the C source" in export("a.jsonl", "--as", "c", "-o", "model.tsk", status=1)
    assert "Give --as c" in export("a.jsonl", "-o", "model.tsk", "--prefix", "p", status=1)
    assert "already a bundle" in export(BUNDLE, "-o", "model.tsk", status=1)
    assert "converted alone" in export("a.jsonl", BUNDLE, "-o", "model.c", status=1)
