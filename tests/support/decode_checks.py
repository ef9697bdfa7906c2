"""Run a decode schedule over a cache whose unused slots hold NaN, and compare it with float64."""

import math

import numpy as np

from tests.support import RULE_TARGET, by_rule, tensor_cores
from tests.support.attention_checks import assert_close
from tests.support.attention_reference import attend
from tilesched.ir.dtypes import MANTISSA_BITS, numpy_type
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.schedules import decode, mla_decode

_COPIES = "_gathered", "_wide", "_dequantized"
NO_PAGE = 2**30
"""In the slots of a table that no token reaches."""


def assert_one_pass(s):
    """Both matmuls are on the tensor cores in one loop, and no copy of the cache or the scores is made."""
    program = s.program
    matmuls = [name for name, op in program.operations.items() if op.instruction == tensor_cores(s.target)]
    assert len(matmuls) == 2
    assert not [op.name for op in program.operations.values() if is_matmul(op) and op.name not in matmuls]
    assert program.paths[matmuls[1]][-1] in program.paths[matmuls[0]]
    assert not [x.name for x in program.buffers if x.memory == "global" and x.name.endswith(_COPIES)]


def tiles_of(s):
    """How many blocks read the cache."""
    matmul = next(name for name, op in s.program.operations.items() if op.instruction == tensor_cores(s.target))
    return math.prod(loop.stop.high for loop in s.program.paths[matmul] if loop.kind in ("block", "cluster"))


def stored(dense, lengths, page, shape, table):
    """The cache that holds `dense[batch, heads, token, channel]`, heads first."""
    cache = np.full(shape, np.nan)
    for b, length in enumerate(lengths):
        for j in range(length):
            cache[(table[b, j // page], slice(None), j % page) if page else (b, slice(None), j)] = dense[b, :, j]
    return cache


def dequantized(dense, scale, by, page, table, dtype):
    if by in ("tensor", "head"):
        return dense.astype("float64") * scale[:, None, None]
    b, h, j = np.indices(dense.shape[:3], sparse=True)
    entry, row = (table[b, j // page] % len(scale), j % page) if page else (b, j)
    return (dense.astype("float32") * scale[entry, h, row // (1 if by == "token" else by), None]).astype(dtype)


def check_decode(execute, lengths, heads, length, dim, *, latent=False, counts=None, sizes=None, **options):
    """`counts` are the query lengths. `sizes` gives the symbolic extents, which must include the batch."""
    how = {"target": options.pop("target", RULE_TARGET), "chooser": options.pop("chooser", None)}
    batch, declare = "batch" if sizes else len(lengths), mla_decode if latent else decode
    operator = declare(batch, heads, length, dim, query_lengths=counts is not None, **options)
    assert_one_pass(s := by_rule(operator, **how))

    rng, values = np.random.default_rng(0), operator.signature.named(sizes or {})
    shapes = {t.name: t.shape_at(values) for t in operator.signature.inputs}
    dtype, page = numpy_type(operator.signature.inputs[0].dtype), options.get("page")

    def heads_first(x):
        return x.swapaxes(1, 2) if options.get("layout") == "blhd" else x

    def drawn(shape):
        return rng.standard_normal(shape).astype(dtype)

    if latent:
        laid = {"KV": (shapes["KV"][0], 1, *shapes["KV"][1:])}
    else:
        laid = {name: heads_first(np.empty(shapes[name], bool)).shape for name in "KV"}
    entries, _, room, _ = next(iter(laid.values()))
    table = np.full(shapes.get("table", (0, 0)), NO_PAGE, "int32")
    used = np.clip(lengths, 0, room * table.shape[1] if page else room)
    if page:
        is_used = np.arange(table.shape[1]) * page < used[:, None]
        table[is_used] = rng.permutation(entries)[: is_used.sum()]
    dense = [drawn((len(used), shape[1], used.max(), shape[3])) for shape in laid.values()]
    held = numpy_type(operator.signature.inputs[1].dtype)
    dense = [(x.astype("float64") * (24 if held == "int8" else 1)).astype(held) for x in dense]
    caches = [stored(x, used, page, shape, table) for x, shape in zip(dense, laid.values(), strict=True)]
    caches = [(np.nan_to_num(x, nan=127) if held == "int8" else x).astype(held) for x in caches]
    factors = [
        np.float32(rng.uniform(0.5, 2, shapes[x]) / (24 if held == "int8" else 1)) for x in shapes if "scale" in x
    ]
    if factors:
        dense = [dequantized(*x, options["scales"], page, table, dtype) for x in zip(dense, factors, strict=True)]
    caches = [np.ascontiguousarray(x[:, 0] if latent else heads_first(x)) for x in caches]
    q = drawn(shapes["Q"])
    indices = [np.int32(lengths), *[table] * bool(page), *([] if counts is None else [np.int32(counts)])]

    found = execute(s, q, *caches, *indices, *factors)
    found, lse = found if options.get("lse") else (found, None)
    assert found.dtype == dtype
    q, found = heads_first(q), heads_first(found)
    k, v = (dense[0], dense[0][..., : found.shape[3]]) if latent else dense
    variant = {name: options[name] for name in ("scale", "window", "softcap") if name in options}
    for b, keys in enumerate(used):
        new = q.shape[2] if counts is None else counts[b]
        own = (x[b : b + 1, :, :n] for x, n in ((q, new), (k, keys), (v, keys)))
        expected = attend(*own, causal=True, **variant)
        assert_close(found[b : b + 1, :, :new], expected.output, expected.magnitude)
        assert not found[b, :, new:].astype("float64").any()
        if lse is not None:
            np.testing.assert_allclose(lse[b : b + 1, :, :new], expected.lse, 1e-5, 2.0 ** -MANTISSA_BITS[dtype.name])
    return s
