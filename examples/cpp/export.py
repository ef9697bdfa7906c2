"""Write model.c and model.h for serve.cpp, in the working directory. Name targets, or none for the current GPU."""

import sys

import tilesched as ts
from tilesched.schedules import gemm

PROJ = gemm("m", 256, 2048, "bfloat16", out_dtype="float32")

if __name__ == "__main__":
    kernels = [ts.compile(PROJ, target, sizes={"m": [16, 4096]}) for target in sys.argv[1:] or [None]]
    ts.export_c({"proj": kernels}, "model.c")
