"""Loads, stores, conversions and exchanges between lanes."""

import ml_dtypes
import numpy as np

from tests.emulator.scalars import LANES, as_integer, lanes, reader, writer
from tests.emulator.table import instruction

FLOATS = {
    "f16": np.dtype("float16"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}


def decode(bits, kind):
    return np.asarray(bits).astype(f"uint{8 * FLOATS[kind].itemsize}").view(FLOATS[kind]).astype("float32")[()]


def encode(value, kind, saturate=False):
    value = np.asarray(value, "float32")
    if saturate:
        limit = np.float32(ml_dtypes.finfo(FLOATS[kind]).max)
        value = np.asarray(np.clip(value, -limit, limit))
    return as_integer(value.astype(FLOATS[kind]).view(f"uint{8 * FLOATS[kind].itemsize}"))


def computing(operands, function):
    """The step that writes `function` of the other operands to the first."""
    put, sources = writer(operands[0]), [reader(x) for x in operands[1:]]
    return lambda warp, mask: put(warp.values, function(*[get(warp.values) for get in sources]), mask)


@instruction(
    r"(?:prefetch|cp\.async\.bulk\.prefetch|createpolicy|griddepcontrol|fence|setmaxnreg|wgmma\.fence|bar\.warp)\..*"
    r"|tcgen05\.fence::.*|fabric\.wait\..*"
)
def _no_effect(operands):
    return lambda warp, mask: None


@instruction(r"add\.f32")
def _add(operands):
    return computing(operands, np.add)


@instruction(r"cvt\.f32\.(b?f16)")
def _widen(operands, kind):
    return computing(operands, lambda bits: decode(bits, kind))


@instruction(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _widen_pair(operands, kind):
    return computing(operands, lambda x: encode(decode(x, kind), "f16") | encode(decode(x >> 8, kind), "f16") << 16)


@instruction(r"cvt\.rn\.satfinite\.e2m1x2\.f32")
def _narrow_to_nibbles(operands):
    """PTX ISA, "cvt": to nearest even, and NaN gives the largest positive value."""

    def code(x):
        above = [x > t if n % 2 == 0 else x >= t for n, t in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5))]
        return sum(map(as_integer, above))

    def nibble(x):
        return as_integer(np.where(np.isnan(x), 7, code(np.abs(x)) + 8 * np.signbit(x)))

    return computing(operands, lambda high, low: nibble(high) << 4 | nibble(low))


@instruction(r"cvt\.rn(\.satfinite)?\.(\w+)x2\.f32")
def _narrow_pair(operands, saturate, kind):
    shift = 8 * FLOATS[kind].itemsize
    return computing(operands, lambda high, low: encode(high, kind, saturate) << shift | encode(low, kind, saturate))


@instruction(r"ex2\.approx(\.ftz)?\.f32")
def _power_of_two(operands, flushes):
    return computing(operands, lambda x: np.exp2(x) * np.logical_not(x < -126) if flushes else np.exp2(x))


@instruction(r"rcp\.approx\.ftz\.f32")
def _reciprocal(operands):
    return computing(operands, lambda x: 1 / x * np.logical_not(abs(x) > 2.0**126))


@instruction(r"div\.full\.f32")
def _divide(operands):
    return computing(operands, np.divide)


@instruction(r"fma\.rn\.(b?f16)x2")
def _multiply_add_pair(operands, kind):
    def half(words, shift):
        a, b, c = (np.asarray(decode(word >> shift, kind), "float64") for word in words)
        return encode(a * b + c, kind) << shift

    return computing(operands, lambda *words: half(words, 0) | half(words, 16))


@instruction(r"mov\.b32")
def _pack(operands):
    return computing(operands, lambda low, high: low | high << 16)


@instruction(r"max\.bf16x2")
def _maximum_pair(operands):
    """PTX ISA, "max": a NaN loses to a number."""

    def half(a, b, shift):
        return encode(np.fmax(decode(a >> shift, "bf16"), decode(b >> shift, "bf16")), "bf16") << shift

    return computing(operands, lambda a, b: half(a, b, 0) | half(a, b, 16))


@instruction(r"lop3\.b32")
def _logic(operands):
    """PTX ISA, "lop3": bit 4a + 2b + c of the table is the result for the bits a, b and c."""

    def apply(a, b, c, table):
        rows = [n for n in range(8) if table >> n & 1]
        return sum((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) & 0xFFFFFFFF for n in rows)

    return computing(operands, apply)


@instruction(r"prmt\.b32")
def _permute(operands):
    """PTX ISA, "prmt": each nibble of the selector names one of eight bytes, or with its top bit, that byte's sign."""

    def byte(a, b, nibble):
        chosen = np.where(nibble & 4, b, a) >> nibble % 4 * 8 & 0xFF
        return as_integer(np.where(nibble & 8, (chosen >> 7) * 0xFF, chosen))

    return computing(operands, lambda a, b, c: sum(byte(a, b, c >> 4 * n & 15) << 8 * n for n in range(4)))


@instruction(r"shfl_sync\.(idx|bfly)\.b32")
def _shuffle(operands, mode):
    assert [x.value for x in operands[3:]] == [31, 0xFFFFFFFF]
    return computing(operands[:3], lambda x, lane: lanes(x)[(LANES ^ lane if mode == "bfly" else lane) % 32])


@instruction(r"vote_sync\.ballot\.b32")
def _ballot(operands):
    assert operands[2].value == 0xFFFFFFFF
    return computing(operands[:2], lambda holds: int(((lanes(holds) != 0) << LANES).sum()))


def _region(warp, space, addresses):
    return warp.block.shared if space == "shared" else warp.cluster.memory.at(addresses[0])


@instruction(r"ld\.(global|shared)(?:\.v[24])?\.[bu](\d+)")
def _load(operands, space, bits):
    puts, address, width = [writer(x) for x in operands[:-1]], reader(operands[-1]), int(bits) // 8

    def step(warp, mask):
        addresses = lanes(address(warp.values))[mask]
        region = _region(warp, space, addresses)
        for n, put in enumerate(puts):
            words = np.zeros(32, "int64")
            words[mask] = region.read(addresses + n * width, width, width if n else width * len(puts))
            put(warp.values, words, mask)

    return step


@instruction(r"st\.(global|shared)(?:\.v[24])?\.([bf])(\d+)")
def _store(operands, space, kind, bits):
    (address, *words), width = [reader(x) for x in operands], int(bits) // 8

    def step(warp, mask):
        addresses = lanes(address(warp.values))[mask]
        region = _region(warp, space, addresses)
        for n, word in enumerate(words):
            span = width if n else width * len(words)
            values = lanes(word(warp.values))[mask]
            values = values.astype("float32").view("uint32") if kind == "f" else values
            region.write(addresses + n * width, width, values, span)

    return step


def _flushed(x):
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)


@instruction(r"red\.global\.(add|max|min)(?:\.v[24])?\.([suf])(32|64)")
def _reduce(operands, combiner, kind, bits):
    """PTX ISA, "red": the lanes combine one at a time, and `add.f32` flushes subnormal inputs and results."""
    (address, *words), width = [reader(x) for x in operands], int(bits) // 8
    dtype, combine = np.dtype(f"{kind.replace('s', 'i')}{width}"), {"add": np.add, "max": np.maximum, "min": np.minimum}
    settle = _flushed if dtype == "float32" else np.asarray

    def step(warp, mask):
        addresses = lanes(address(warp.values))[mask]
        region = _region(warp, "global", addresses)
        region.read(addresses, width, width * len(words))  # checks the vectors' alignment
        for n, word in enumerate(words):
            places, values = addresses + n * width, settle(lanes(word(warp.values))[mask].astype(dtype))
            while places.size:  # one lane for each address
                first = np.unique(places, return_index=True)[1]
                total = combine[combiner](settle(region.read(places[first], width).view(dtype)), values[first])
                region.write(places[first], width, settle(total).view(f"u{width}"))
                places, values = np.delete(places, first), np.delete(values, first)

    return step


@instruction(r"stmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16")
def _store_matrices(operands, count, transposed):
    """PTX ISA, "stmatrix": lanes 8n to 8n + 7 address the rows of matrix n, and four lanes hold each row."""
    (address, *words), count = [reader(x) for x in operands], int(count)
    assert len(words) == count

    def step(warp, mask):
        matrices = np.array([lanes(word(warp.values)) for word in words]).astype("uint32").view("uint16")
        matrices = matrices.reshape(count, 8, 8)
        rows = lanes(address(warp.values))[: 8 * count].reshape(count, 8, 1)
        warp.block.shared.read(rows, 2, 16)  # checks their alignment
        warp.block.shared.write(rows + 2 * np.arange(8), 2, matrices.swapaxes(1, 2) if transposed else matrices)

    return step
