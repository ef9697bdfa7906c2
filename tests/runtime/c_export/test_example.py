"""examples/cpp, which is linked against the mock driver, and runs on that or on the real one."""

import json
import os
import re
import subprocess

import pytest

import tilesched as ts
from tests.runtime.c_export.compiling import CPP, require_cuda_headers, run
from tests.support.checkout import ROOT, python

EXAMPLE = ROOT / "examples/cpp"
PLAIN = r"slow: .* rows of A are aligned to 16 bytes\nm = 7: [1-9]\d* bytes of workspace"


def serve(folder, mock, environment=None):
    """Build the example with the export in `folder`, and run it."""
    (stubs := folder / "stubs").mkdir()
    run("gcc", "-shared", "-Wl,-soname,libcuda.so.1", mock, "-o", library := stubs / "libcuda.so.1", cwd=folder)
    includes = "-I.", "-isystem", require_cuda_headers()
    run(*CPP, *includes, EXAMPLE / "serve.cpp", "model.c", library, "-o", "serve", cwd=folder)
    return subprocess.run([folder / "serve"], env=environment, capture_output=True, text=True, timeout=120)


def test_it_builds_and_notices_that_the_mock_computes_nothing(tmp_path, mock, matmul):
    ts.export_c({"proj": matmul}, tmp_path / "model.c")
    done = serve(tmp_path, mock, os.environ | {"LD_LIBRARY_PATH": str(tmp_path / "stubs")})
    wrong = [int(count) for count in re.findall(r"(\d+) wrong", done.stdout)]
    assert done.returncode == 1 and wrong == [2 * m * 256 for m in (1, 16, 130, 7)], done.stderr
    assert re.search(PLAIN, done.stdout)
    launches = [json.loads(line) for line in done.stderr.splitlines()]
    assert len(launches) >= 10 and {launch["stream"] for launch in launches} == {5}


@pytest.mark.gpu
def test_it_is_exact_on_the_gpu(tmp_path, mock):
    python(EXAMPLE / "export.py", cwd=tmp_path, path=ROOT)
    done = serve(tmp_path, mock)
    assert done.returncode == 0 and done.stdout.count(", 0 wrong\n") == 4, done.stdout + done.stderr
    assert re.search(PLAIN, done.stdout) and done.stdout.count("slow") == 1
