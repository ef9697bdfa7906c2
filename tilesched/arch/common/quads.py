"""`ldmatrix` for ordinary reads of 32-bit words from shared memory, where a warp's quads read them as it delivers them.

PTX ISA, "ldmatrix": each 8 lanes address the rows of a matrix, of 16 bytes each. A quad receives one row, or with
`.trans` one column of halfwords, of which each lane has two rows. The whole warp must execute it.
"""

from collections.abc import Iterable, Iterator, Sequence

from tilesched.arch.common import memory
from tilesched.arch.site import Site
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import TRUE, Call, Const, Expr, Load, call, cast, counter, linear
from tilesched.ir.lowered.layout import LANE, WARP_SIZE
from tilesched.ir.lowered.thread import element, u32
from tilesched.ir.rewrite import substitute, walk

_QUAD, _ROWS, _HALF = 4, 8, 16
_GROUP, _PLACE = counter("quad", "thread", WARP_SIZE // _QUAD), counter("place", "thread", _QUAD)

Offset = tuple[int, ...]


def load_words(site: Site, accesses: Iterable[Load]) -> dict[Load, Expr]:
    """Load those accesses by which the lanes of each quad read four adjacent words."""
    found: dict[Load, Expr] = {}
    for corner, own in _by_corner(site, accesses, _PLACE).items():
        rows = [substitute(index, {_GROUP: LANE % _ROWS}) for index in corner]
        for offsets in _batches(list(own)):
            first = own[offsets[0]]
            words = memory.unpacked(_ldmatrix(site, first.buffer, rows, offsets, ""), first.dtype, len(offsets))
            found |= dict(zip((own[x] for x in offsets), words, strict=True))
    return found


def load_halves(site: Site, accesses: Iterable[Load]) -> dict[Load, tuple[Expr, int]]:
    """Load those accesses by which each two quads read one of four adjacent words: the first quad gets its low half.

    Gives a register and the bit at which the half starts in it. Successive accesses share a register.
    """
    found: dict[Load, tuple[Expr, int]] = {}
    for corner, own in _by_corner(site, accesses, _GROUP // 2).items():
        partners = dict(zip(list(own)[::2], list(own)[1::2], strict=False))
        steps = {_difference(second, first) for first, second in partners.items()}
        if len(steps) != 1 or any(_GROUP in index.variables for index in corner):
            continue
        rows = [substitute(x, {_PLACE: LANE % _ROWS // 2}) + LANE % 2 * n for x, n in zip(corner, *steps, strict=True)]
        for offsets in _batches(list(partners)):
            words = _ldmatrix(site, own[offsets[0]].buffer, rows, offsets, ".trans")
            for first, word in zip(offsets, words, strict=True):
                found |= {own[first]: (word, 0), own[partners[first]]: (word, _HALF)}
    return found


def bit_fields(value: Expr, word: Load) -> dict[Expr, int]:
    """The right shifts of `word` that `value` masks, with the masks' widths. Empty if it has any other use for it."""

    def users(e: Expr) -> list[Expr]:
        return [x for x in walk(value) if e in x.children]

    fields: dict[Expr, int] = {}
    for shifted in (x for wide in users(word) for x in (users(wide) if wide is cast(INDEX, word) else [wide])):
        if not (isinstance(shifted, Call) and shifted.op == "shr" and shifted.args[0] is cast(INDEX, word)):
            return {}
        match users(shifted):
            case [Call("bitand", (_, Const(mask)))] if mask > 0:
                fields[shifted] = int(mask).bit_length()
            case _:
                return {}
    return fields


def load_fields(site: Site, fields: Sequence[tuple[Load, Expr]], width: int) -> list[Expr | None]:
    """For each word and shift count, a value with the same low `width` bits, if `load_halves` can fetch them."""
    counts = [count - LANE // _QUAD % 2 * _HALF for _, count in fields]
    if not all(count.low >= 0 and count.high + width <= _HALF for count in counts):
        return [None] * len(fields)
    halves = load_halves(site, dict.fromkeys(word for word, _ in fields))
    return [
        call("shr", cast(INDEX, halves[word][0]), count + halves[word][1]) if word in halves else None
        for (word, _), count in zip(fields, counts, strict=True)
    ]


def _by_corner(site: Site, accesses: Iterable[Load], word: Expr) -> dict[tuple[Expr, ...], dict[Offset, Load]]:
    """The accesses to the `word` of a vector of four, by where that starts: indices and their constant offsets."""
    alike: dict[tuple[Expr, ...], dict[Offset, Load]] = {}
    for access in accesses:
        indices = tuple(substitute(index, {LANE: _GROUP * _QUAD + _PLACE}) for index in access.indices)
        first = memory.shifted(Load(access.buffer, indices, access.dtype), -word)
        is_vector = word.variables.isdisjoint(first.variables) and memory.starts_a_vector(site.storage, first, _QUAD)
        if is_vector and memory.is_inside(site, access) is TRUE:
            offset = tuple(linear(index)[1] for index in first.indices)
            alike.setdefault(tuple(x - n for x, n in zip(first.indices, offset, strict=True)), {})[offset] = access
    return alike


def _difference(a: Offset, b: Offset) -> Offset:
    return tuple(x - y for x, y in zip(a, b, strict=True))


def _batches(offsets: list[Offset]) -> Iterator[list[Offset]]:
    """Fours that are the corners of a parallelogram, so that addresses are linear in the lane's bits; else twos."""
    while len(offsets) > 1:
        a, b, *rest = offsets
        fourth = [x for x in rest if _difference(x, rest[0]) == _difference(b, a)]
        batch = [a, b, rest[0], *fourth] if fourth else [a, b]
        offsets = [x for x in offsets if x not in batch]
        yield batch


def _ldmatrix(site: Site, buffer: str, rows: Sequence[Expr], offsets: list[Offset], form: str) -> list[Load]:
    """One matrix for each offset from `rows`, which are the indices at which the first 8 lanes' rows start."""
    first, *others = offsets[:3]
    indices = [index + n for index, n in zip(rows, first, strict=True)]
    for bit, other in enumerate(others):
        taken = LANE // (_ROWS << bit) % 2
        indices = [index + taken * n for index, n in zip(indices, _difference(other, first), strict=True)]
    array = site.code.array(buffer, "uint32", len(offsets))
    words = [element(array, n) for n in range(len(offsets))]
    address = site.read_at[buffer] + site.storage.shared(buffer).offset(indices)
    site.code.ptx(f"ldmatrix.sync.aligned.m8n8.x{len(words)}{form}.shared.b16", *words, u32(address))
    return words
