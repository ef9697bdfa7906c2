"""The import rules, and the package as users install it."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["errors", "ir", "runtime", "torch", "frontend", "arch", "schedule", "lower", "codegen", "schedules"]
LAYERS += ["autotune"]
FRONT = ROOT / "tilesched/torch/__init__.py"  # like the package's own, it hands on public names from above
SCALARS = {f"tilesched.ir.{name}" for name in ("dtypes", "evaluate", "expr", "serialize", "signature", "text")}


def imports(layer):
    folder = ROOT / layer if layer in ("schedules", "autotune") else ROOT / "tilesched" / layer
    for path in folder.rglob("*.py") if folder.is_dir() else [folder.with_suffix(".py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name, "") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    found = list(imports(layer))
    assert found or layer == "errors"
    for path, module, name in found:
        top, _, rest = module.partition(".")
        if top == "tilesched" and path != FRONT:
            assert LAYERS.index(rest.partition(".")[0] or "autotune") <= LAYERS.index(layer), (path, module)
            assert layer != "runtime" or not rest.startswith("ir") or module in SCALARS, (path, module)
        elif top == "tvm":
            assert layer in ("frontend", "codegen") or (layer == "schedules" and name in ("te", "topi")), path
        elif layer == "runtime":
            assert top in {"numpy", "ml_dtypes", "cuda", *sys.stdlib_module_names}, (path, module)


def python(*arguments, cwd, path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(path), *(p for p in sys.path if Path(p) != ROOT)])}
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_runtime_loads_no_compiler(tmp_path):
    script = "import sys, tilesched; tilesched.Kernel; print({'tvm', 'xgboost', 'tilesched.lower'} & set(sys.modules))"
    assert python("-c", script, cwd=tmp_path, path=ROOT).strip() == "set()"


def test_without_cuda_packages_all_but_building_works(tmp_path):
    script = """
import sys; sys.modules["cuda"] = None
import numpy as np, tilesched as ts
from tilesched.schedules import default_rule, gemm
default_rule(s := ts.Schedule(gemm(8, 8, 16, "float16")))
print(ts.interpret(s, *[np.ones((8, 16), "float16")] * 2)[0, 0])
try: ts.build(s)
except ts.CompileError as error: print(error)
"""
    result, error = python("-c", script, cwd=tmp_path, path=ROOT).splitlines()
    assert result == "16.0" and "needs NVRTC" in error


@pytest.mark.slow
def test_a_wheel_tunes_outside_the_checkout(tmp_path):
    pytest.importorskip("setuptools", minversion="70.1")
    shutil.copytree(ROOT, source := tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    install = "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target"
    python(*install, site := tmp_path / "site", source, cwd=tmp_path, path=tmp_path)
    shutil.rmtree(source)
    (tmp_path / "schedules.py").write_text("raise SystemExit('a file of the user was imported')")
    assert python("-c", "import tilesched.schedules as s; print(s.__file__)", cwd=tmp_path, path=site).startswith(
        str(site)
    )
    tune = "tune", "gemm", "--m", "64", "--n", "64", "--k", "64", "--trials", "0"
    assert "predicted, not measured" in python(site / "bin/tilesched", *tune, cwd=tmp_path, path=site)
