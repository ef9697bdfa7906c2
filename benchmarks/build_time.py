"""The CPU time of building a GEMM, with an empty compile cache and from it. Needs no GPU."""

import os
import statistics
import subprocess
import sys
import tempfile
import time


def once() -> float:
    import tilesched as ts
    from tilesched.codegen import build, nvrtc, tirx  # noqa: F401  (imports are not part of a build)
    from tilesched.schedules import default_rule, gemm

    nvrtc.version()
    operator, start = gemm(4096, 4096, 4096), time.process_time()
    default_rule(schedule := ts.Schedule(operator, "sm_90a"))
    ts.build(schedule)
    return time.process_time() - start


if __name__ == "__main__" and sys.argv[1:]:
    print(once())
elif __name__ == "__main__":
    runs = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TILESCHED_CACHE_DIR": cache}
            command = [sys.executable, "-m", "benchmarks.build_time", "once"]
            runs.append([float(subprocess.check_output(command, env=environment)) for _ in ("cold", "cached")])
    cold, cached = map(statistics.median, zip(*runs, strict=True))
    print(f"cold {cold:.2f} s, from the cache {cached * 1000:.0f} ms (medians of 5 fresh processes)")
