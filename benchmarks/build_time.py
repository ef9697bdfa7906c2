"""The time to schedule and build a GEMM and causal attention, with an empty compile cache and from it. Needs no GPU."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

_PROCESSES = 5


def once(name: str) -> float:
    import tilesched as ts
    from tilesched.codegen import build, nvrtc, tirx  # noqa: F401  (imports are not part of a build)
    from tilesched.schedules import attention, default_rule, gemm

    nvrtc.version()
    operator = gemm(4096, 4096, 4096) if name == "gemm" else attention(2, 16, 8192, 128, causal=True)
    start = time.perf_counter()
    default_rule(schedule := ts.Schedule(operator, "sm_90a"))
    ts.build(schedule)
    return time.perf_counter() - start


def cold_and_cached(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-m", "benchmarks.build_time", name], {"TILESCHED_CACHE_DIR": cache}
        return [float(subprocess.check_output(command, env=os.environ | environment)) for _ in ("cold", "cached")]


if __name__ == "__main__" and sys.argv[1:]:
    print(once(sys.argv[1]))
elif __name__ == "__main__":
    for case in ("gemm", "attention"):
        cold, cached = map(statistics.median, zip(*(cold_and_cached(case) for _ in range(_PROCESSES)), strict=True))
        print(f"{case}: cold {cold:.2f} s, from the cache {cached * 1000:.0f} ms (medians of {_PROCESSES} processes)")
