"""Names that are safe in CUDA, however the user spelt them."""

import re
from collections import Counter

from tilesched.ir.text import identifier

# Keywords, and every name that the generated code or NVRTC's built-in header uses without a prefix.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval
    constexpr constinit const_cast continue co_await co_return co_yield decltype default delete do double dynamic_cast
    else enum explicit export extern false float for friend goto half if inline int long mutable namespace new noexcept
    not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return
    short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef
    typeid typename typeof union unsigned using virtual void volatile while xor xor_eq main min max assert offsetof
    threadIdx blockIdx blockDim gridDim warpSize uchar ushort uint ulong linux unix NULL INFINITY NAN
    NAN_PROPAGATING""".split()
)
_BUILT_IN = re.compile(r"(cuda|CUDA|CU[a-z_]|NV|tvm_|pin_|va_).*|.*_t")


class Names:
    def __init__(self, functions: set[str]) -> None:
        self._taken = set(_RESERVED) | functions
        self._counts: Counter[str] = Counter()

    def new(self, choice: str) -> str:
        name = identifier(re.sub(r"#\d+(_\d+)?$", "", choice))
        stem = name = f"x_{name}x" if _BUILT_IN.fullmatch(name) else name
        while name in self._taken:  # thousands may share a stem, so the search goes on from its last number
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem] + 1}"
        self._taken.add(name)
        return name


def kernel_symbol(name: str) -> str:
    """The kernel's symbol, as profilers show it."""
    return "ts_" + identifier(name)
