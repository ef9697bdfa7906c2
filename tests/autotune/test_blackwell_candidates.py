"""The tuner's search reaches every instruction and choice of Blackwell and Rubin, with no GPU."""

import numpy as np
import pytest

from tests.schedules.test_prune import expanding, pruned_matmul
from tests.support import instructions, launches_of
from tilesched.arch.target import find_target
from tilesched.autotune.search.evolution import Search
from tilesched.autotune.search.space import Space
from tilesched.schedules import attention, codebook_gemm, compress_2to4, gemm, mla_decode, sparse_gemm

N, E4M3 = 2048, "float8_e4m3fn"
KINDS = {
    "small tiles": ("sm_100a", gemm(48, N, N), ["tcgen05.mma f16 m64", {"launch control": True}]),
    "sparse": ("sm_100a", sparse_gemm(N, N, N), ["tcgen05.mma sparse f16"]),
    "sparse fp8": ("sm_103a", sparse_gemm(N, N, N, E4M3), ["tcgen05.mma sparse f8f6f4"]),
    "sparse mx": ("sm_100f", sparse_gemm(N, N, N, "mxfp8"), ["tcgen05.mma sparse mxf8f6f4"]),
    "fp4": ("sm_110a", gemm(N, N, N, "fp4"), ["tcgen05.mma f8f6f4"]),
    "mxfp6": ("sm_100a", gemm(N, N, N, "mxfp6"), ["tcgen05.mma mxf8f6f4"]),
    "swizzled": ("sm_100a", gemm(N, N, N, "mxfp8", scales="swizzled", out_dtype="mxfp4"), ["tma scales"]),
    "rubin fp8": (
        "sm_107a",
        gemm(N, N, N, E4M3),
        ["tcgen05.mma f8", "tcgen05.mma f8 k64", "tcgen05.mma f8 k64 collector", {"oversized memory": True}],
    ),
    "rubin f16": ("sm_107f", gemm(N, N, N), ["tcgen05.mma f16 collector", {"cluster": (6, 4)}]),
    "rubin mxfp8": ("sm_107a", gemm(N, N, N, "mxfp8"), ["tcgen05.mma mxfp8 k64"]),
    "rubin mxfp4": ("sm_107a", gemm(N, N, N, "mxfp4"), ["tcgen05.mma mxfp4 k128", "tcgen05.mma mxfp4"]),
    "rubin int8": ("sm_107a", gemm(N, N, N, "int8"), ["tcgen05.mma ti16", "mma.sync i8"]),
    "codebook": ("sm_107a", codebook_gemm(16, N, N), ["tcgen05.mma lut"]),
    "pruning": ("sm_107a", pruned_matmul(N, N, N, False), ["tcgen05.ld.spcompress", "tcgen05.mma f16"]),
    "pruning rounded": ("sm_107a", pruned_matmul(N, N, N, True), ["spcompress"]),
    "expanding": ("sm_107a", expanding(*compress_2to4(np.zeros((N, N), "float16"))), ["spdecompress"]),
    "consumer": ("sm_120a", gemm(N, N, N, "nvfp4"), ["mma.sync nvfp4", "tma load", {"copies": "cp.async"}]),
    "attention": ("sm_100a", attention(2, 8, N, 128, causal=True), [{"polynomial exponentials": 4}, {"pair": True}]),
    "latent": ("sm_100a", mla_decode(64, 128, N), [{"second issuer": True}, {"second issuer": False}]),
}


@pytest.mark.first_case_quick
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(2)
def test_it_is_among_the_candidates_and_lowers(kind):
    target, operator, wanted = KINDS[kind]
    search = Search(Space(operator, find_target(target), None, {}))
    search.propose(8, 1000)

    def has(candidate, x):
        return x in instructions(candidate.schedule) if isinstance(x, str) else x.items() <= set(candidate.choices)

    for x in wanted:
        for _ in range(20):
            if found := next((candidate for candidate in search.known.values() if has(candidate, x)), None):
                break
            search.draw(16)
        assert found and launches_of(found.schedule), x
