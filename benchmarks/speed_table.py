"""The README's speed table: a line for each suite and peer, computed from the benchmark's results."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

Row = Mapping[str, Any]

START = "<!-- speed table: written by `python -m benchmarks.chart` -->"
END = "<!-- end of speed table -->"

_CAPTIONS = {
    "dense": ("Dense GEMM", "cuBLAS"),
    "skinny": ("Skinny GEMM", "cuBLAS"),
    "unaligned": ("Unaligned GEMM", "cuBLAS, on the same unpadded arrays"),
    "fused": ("GEMM with a fused epilogue", "cuBLASLt's epilogue, `torch.addmm`, `torch.compile`"),
    "narrow": ("fp8, int8, tf32 and 2:4 sparse GEMM", "`torch._scaled_mm`, `torch._int_mm`, cuBLAS, cuSPARSELt"),
    "batched": ("Batched and grouped GEMM", "`torch.bmm`, `torch._grouped_mm`"),
    "quantized": ("GEMM with 4-bit weights", "cuBLAS, on bfloat16 weights"),
    "memory": ("Norms, softmax and gated activations", "A copy of as many bytes"),
    "attention": ("Attention", "cuDNN"),
    "variants": ("Attention with a window, soft cap, ALiBi or packed documents", "FlexAttention"),
    "decode": ("Decode attention", "cuDNN"),
    "latent/deepseek-16-heads": ("Latent attention (MLA), 16 heads", "A copy of as many bytes"),
    "latent/deepseek-128-heads": ("Latent attention (MLA), 128 heads", "cuBLAS's FLOP rate"),
}
"""The title and the peer of a suite. A `suite/name` gets a line of its own, since a mean of unlike peers misleads."""

_LIBRARIES = ("FlashAttention-4", "QuACK")
"""Peers that may be missing. A caption names those that raced."""

_SECOND_PEERS = {"Triton": "Triton, by `torch.compile` in max-autotune mode"}


def speed_table(rows: Sequence[Row]) -> str:
    """The table in Markdown. Suites and second peers that have no caption appear under their names in the results."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        own = f"{row['suite']}/{row['name']}"
        groups[own if own in _CAPTIONS else row["suite"]].append(row)
    lines = ["| Suite | Workloads | Peer | Ratio | Worst |", "|---|--:|---|--:|--:|"]
    for key, group in groups.items():
        lines += _lines(key, group)
    return "\n".join(lines)


def with_speed_table(readme: str, rows: Sequence[Row]) -> str:
    """The README's text, with the table of `rows` in place of whatever stands between the markers."""
    before, _, rest = readme.partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"The README has no place for the speed table. Add the lines {START} and {END}.")
    return f"{before}{START}\n\n{speed_table(rows)}\n\n{END}{after}"


def _lines(key: str, rows: Sequence[Row]) -> Iterator[str]:
    title, peer = _CAPTIONS.get(key, (key, ""))
    if not peer or any(row.get("baseline") for row in rows):  # a baseline ran because the caption's peer could not
        peer = ", ".join(dict.fromkeys(row["peer"] for row in rows))
    elif libraries := [name for name in _LIBRARIES if any(_has_raced(name, row) for row in rows)]:
        peer = f"{peer}, or {' or '.join(libraries)} where faster"
    if untuned := sum(row.get("origin", "measured") != "measured" for row in rows):
        title += f" ({untuned} untuned)"
    yield _line(title, peer, [row["ratio"] for row in rows])

    seconds: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for name, ratio in row.get("second_ratios", {}).items():
            seconds[name].append(ratio)
    for name, ratios in seconds.items():
        yield _line(title, _SECOND_PEERS.get(name, name), ratios)


def _has_raced(library: str, row: Row) -> bool:
    return any(name.startswith(library) for name in row.get("settings", ()))


def _line(title: str, peer: str, ratios: Sequence[float]) -> str:
    return f"| {title} | {len(ratios)} | {peer} | {_figure(geometric_mean(ratios))} | {_figure(min(ratios))} |"


def _figure(ratio: float) -> str:
    """Two decimals, or three where two would show a loss as a tie."""
    if ratio < 1 and round(ratio, 2) == 1:
        return f"{min(ratio, 0.999):.3f}"
    return f"{ratio:.2f}"
