"""The seconds from starting `tilesched tune`, with an empty compile cache, to its first record and to its end.

Needs the GPU.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = {
    "gemm": "gemm --m 4096 --n 4096 --k 4096",
    "attention": "attention --batch 2 --heads 16 --length 8192 --dim 128 --causal",
}
_TRIALS, _RUNS, _POLLING = 32, 3, 0.02


def once(words: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        log, start, first = Path(folder, "log.jsonl"), time.perf_counter(), None
        command = [sys.executable, "-m", "tilesched", "tune", *words.split(), f"--trials={_TRIALS}", f"--log={log}"]
        environment = os.environ | {"TILESCHED_CACHE_DIR": str(Path(folder, "cache"))}
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
            while process.poll() is None:
                if first is None and log.exists() and b'"measured"' in log.read_bytes():
                    first = time.perf_counter() - start
                time.sleep(_POLLING)
        if process.returncode or first is None:
            raise SystemExit(f"tilesched tune {words} measured nothing.")
        return first, time.perf_counter() - start


if __name__ == "__main__":
    print(f"| Operator | First record, s | {_TRIALS} trials, s |")
    for name, words in COMMANDS.items():
        medians = map(statistics.median, zip(*(once(words) for _ in range(_RUNS)), strict=True))
        print("| {} | {:.1f} | {:.1f} |".format(name, *medians), flush=True)
