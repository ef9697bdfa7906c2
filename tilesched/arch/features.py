"""Which targets have which feature, in the notation of the PTX ISA's "Target ISA Notes"."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    introduced: tuple[str, ...]
    purpose: str


_TCGEN05 = ("sm_100f", "sm_110f")

FEATURES = {
    "threads": Feature(("sm_80",), "any operation, by ordinary threads"),
    "cp.async": Feature(("sm_80",), "threads copy from global to shared memory without waiting"),
    "mma.sync": Feature(("sm_80",), "warps multiply into registers"),
    "mma.sync f8": Feature(("sm_89",), "the same for 8-bit floats"),
    "mma.sp": Feature(("sm_80",), "warps multiply a 2:4 sparse matrix into registers"),
    "fp8 conversion": Feature(("sm_89",), "conversions of 8-bit floats; elsewhere they are done on the bits"),
    "tma": Feature(("sm_90",), "one thread copies a box between global and shared memory"),
    "stmatrix": Feature(("sm_90",), "fragments from registers to shared memory"),
    "cluster": Feature(("sm_90",), "blocks that run together and reach one another's barriers"),
    "dependent launch": Feature(("sm_90",), "a kernel's prologue overlaps the kernel before it"),
    "suspended wait": Feature(("sm_90",), "threads sleep at a barrier; elsewhere they poll it"),
    "setmaxnreg": Feature(("sm_90a", *_TCGEN05, "sm_120f"), "roles trade registers"),
    "wgmma": Feature(("sm_90a",), "warpgroups multiply into registers"),
    "tcgen05": Feature(_TCGEN05, "one thread multiplies into TMEM"),
    "tcgen05 i8": Feature(("sm_100a", "sm_110a"), "the same for 8-bit integers"),
    "tcgen05 k96": Feature(("sm_103a", "sm_107a"), "the same for 96 4-bit floats at a time"),
    "tcgen05.ld.red": Feature(("sm_103f", "sm_110f"), "a load from TMEM that also finds each row's maximum"),
    "block pair": Feature(_TCGEN05, "two blocks multiply as one"),
}
