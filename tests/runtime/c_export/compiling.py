"""Compiling exported sources, and the mock driver."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.support.checkout import ROOT

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
C, CPP = ["gcc", "-std=c11", *STRICT], ["g++", "-std=c++17", *STRICT]
DECLARATIONS = ROOT / "tilesched/runtime/c_export/parts/driver.h"


def run(*words, cwd, status=0):
    """Returns what the compiler said."""
    if not shutil.which(words[0]):
        pytest.skip(f"needs {words[0]}")
    done = subprocess.run([*map(str, words)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stderr[:5000]
    return done.stderr


@cache
def cuda_headers():
    """The folder of NVIDIA's cuda.h, or None."""
    return pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart")


def require_cuda_headers():
    return cuda_headers() or pytest.skip("needs cuda.h: pip install nvidia-cuda-runtime, or set CUDA_HOME")


def mock_object(folder):
    """With cuda.h, the mock reads the export's structs by NVIDIA's layouts."""
    own = ["-include", "stdint.h", "-include", "stddef.h", "-include", DECLARATIONS]
    headers = ["-include", Path(cuda_headers(), "cuda.h")] if cuda_headers() else own
    run("gcc", "-fPIC", "-c", *headers, Path(__file__).with_name("mock_cuda.c"), cwd=folder)
    return folder / "mock_cuda.o"
