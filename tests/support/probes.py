"""A few lines of PTX for each feature, written from the PTX ISA and not by the compiler."""

_MMA = "mma.sync.aligned.{}.row.col.{} {{r,r,r,r}}, {{r,r,r,r}}, {{r,r}}, {{r,r,r,r}};"
_SPARSE = "mma.{}.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {{r,r,r,r}}, {{r,r}}, {{r,r}}, {{r,r,r,r}}, r, 3;"
_BLOCKS = (
    "mma.sync.aligned.m16n8k{}.row.col.kind::{}.block_scale.scale_vec::{}X.f32.{} "
    "{{r,r,r,r}}, {{r,r,r,r}}, {{r,r}}, {{r,r,r,r}}, r, {{0, 1}}, r, {{0, 3}};"
)
_DENSE = "tcgen05.mma.cta_group::1.kind::{} [r], d, d, r, {{r,r,r,r}}, p;"
_GAPPED = "tcgen05.mma.sp.cta_group::1.kind::{} [r], d, d, [r], r, {}, p;"
_COLLECTED = ".collector::a::discard.collector::b::fill"
_SCALED = "tcgen05.mma.cta_group::1.kind::{}.block_scale.block{} [r], d, d, r, [r], [r], p;"

PROBES = {
    "threads": "ld.global.b32 r, [d]; st.global.b32 [d+4], r;",
    "warp scan": "shfl.sync.bfly.b32 r, r, 1, 31, 0xffffffff;",
    "publish": "atom.relaxed.gpu.global.add.u32 r, [d], r; st.relaxed.gpu.global.b64 [d], d;",
    "look-back": "ld.relaxed.gpu.global.b64 d, [d];",
    "red": "red.global.add.f32 [d], r; red.global.add.f64 [d], d; red.global.max.s64 [d], d;",
    "vector red": "red.global.add.v4.f32 [d], {r,s,t,u};",
    "cp.async": "cp.async.cg.shared.global [r], [d], 16, r; cp.async.commit_group; cp.async.wait_group 0;",
    "mma.sync f16": "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {r}, [r];"
    + _MMA.format("m16n8k16", "f32.bf16.bf16.f32"),
    "mma.sync tf32": _MMA.format("m16n8k8", "f32.tf32.tf32.f32"),
    "mma.sync i8": _MMA.format("m16n8k32", "s32.s8.u8.s32"),
    "mma.sync f8": _MMA.format("m16n8k32", "f32.e4m3.e5m2.f32"),
    "mma.sync mxfp8": _BLOCKS.format(32, "mxf8f6f4", 1, "e4m3.e5m2.f32.ue8m0"),
    "mma.sync mxfp4": _BLOCKS.format(64, "mxf4", 2, "e2m1.e2m1.f32.ue8m0"),
    "mma.sync nvfp4": _BLOCKS.format(64, "mxf4nvf4", 4, "e2m1.e2m1.f32.ue4m3"),
    "mma.sp standard": _SPARSE.format("sp"),
    "mma.sp ordered": _SPARSE.format("sp::ordered_metadata"),
    "tma load": "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [r], [d, {r}], [r];",
    "multicast": "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
    "[r], [d, {r}], [r], h;",
    "tma reduce": "cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.tile.bulk_group [d, {r}], [r];",
    "tma store": "cp.async.bulk.tensor.1d.global.shared::cta.tile.bulk_group [d, {r}], [r];",
    "stmatrix": "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r], {r};",
    "wgmma": "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r,s,t,u}, d, d, p, 1, 1, 0, 0;",
    "wgmma tf32": "wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {r,s,t,u}, d, d, p, 1, 1;",
    "wgmma f8": "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e5m2 {r,s,t,u}, d, d, p, 1, 1;",
    "wgmma f8 fast": "wgmma.mma_async.sync.aligned.m64n8k32.f32.e5m2.e4m3 {r,s,t,u}, d, d, p, 1, 1;",
    "wgmma i8": "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.u8 {r,s,t,u}, d, d, p;",
    "wgmma sparse": "wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16 {r,s,t,u}, d, d, r, 1, p, 1, 1, 0, 0;",
    "tcgen05.mma f16": _DENSE.format("f16"),
    "tcgen05.mma tf32": _DENSE.format("tf32"),
    "tcgen05.mma f8": _DENSE.format("f8f6f4"),
    "tcgen05.mma i8": _DENSE.format("i8"),
    "tcgen05.mma mxfp8": _SCALED.format("mxf8f6f4", 32),
    "tcgen05.mma mxfp4": _SCALED.format("mxf4", 32),
    "tcgen05.mma nvfp4": _SCALED.format("mxf4nvf4", 16),
    "tcgen05.mma mxfp4 k96": _SCALED.format("mxf4", 32),
    "tcgen05.mma nvfp4 k96": _SCALED.format("mxf4nvf4", 16),
    "tcgen05.mma f8f6f4": _DENSE.format("f8f6f4"),
    "tcgen05.mma mxf8f6f4": _SCALED.format("mxf8f6f4", 32),
    "tcgen05.mma sparse f16": _GAPPED.format("f16", "{r,r,r,r}"),
    "tcgen05.mma sparse f8f6f4": _GAPPED.format("f8f6f4", "{r,r,r,r}"),
    "tcgen05.mma sparse i8": _GAPPED.format("i8", "{r,r,r,r}"),
    "tcgen05.mma sparse mxf8f6f4": _GAPPED.format("mxf8f6f4.block_scale.block32", "[r], [r]"),
    "tcgen05.mma f16 collector": _DENSE.format("f16" + _COLLECTED),
    "tcgen05.mma f8 k64 collector": _DENSE.format("f8f6f4" + _COLLECTED),
    "tcgen05.mma ti16": _DENSE.format("ti16"),
    "tcgen05.mma lut": "tcgen05.mma.cta_group::1.kind::f8f6f4.decompress::lut::b [r], d, d, [r], r, {r,r,r,r}, p;",
    "tcgen05.cp": "tcgen05.cp.cta_group::1.32x128b.warpx4 [r], d; tcgen05.cp.cta_group::1.128x256b [r], d;",
    "tcgen05.ld": "tcgen05.ld.sync.aligned.32x32b.x2.b32 {s,t}, [r]; tcgen05.wait::ld.sync.aligned;",
    "tcgen05.st": "tcgen05.st.sync.aligned.32x32b.x2.b32 [r], {s,t}; tcgen05.wait::st.sync.aligned;",
    "tcgen05.ld.red": "tcgen05.ld.red.sync.aligned.32x32b.x2.max.f32 {s,t}, u, [r];",
    "spcompress": "spcompress.b16.b2.sp::2:4.x1 {r}, {s}, {t,u}, t;",
    "spdecompress": "spdecompress.b16.b2.sp::2:4.x1 {r,s}, {t}, {u};",
    "tcgen05.ld.spcompress": "tcgen05.ld.spcompress.sync.aligned.32x32b.x4.max.sp::2:4.abs.f32.b2 {u}, {s,t}, [r];",
    "tma im2col": "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
    "[r], [d, {r,r,r}], [r], {h};",
    "cluster": "mapa.shared::cluster.u32 r, r, s; barrier.cluster.arrive; barrier.cluster.wait;",
    "block pair": "tcgen05.mma.cta_group::2.kind::f16 [r], d, d, r, {r,r,r,r,r,r,r,r}, p;",
    "setmaxnreg": "setmaxnreg.dec.sync.aligned.u32 24;",
    "dependent launch": "griddepcontrol.wait;",
    "suspended wait": "mbarrier.try_wait.parity.shared::cta.b64 p, [r], s;",
    "fp8 conversion": "cvt.rn.satfinite.e4m3x2.f32 h, r, s; cvt.rn.f16x2.e5m2x2 r, h;",
    "multimem": "multimem.red.relaxed.sys.global.add.v2.bf16x2 [d], {r,s}; multimem.st.relaxed.sys.global.f32 [d], r;",
    "fabric": "fabric.try_red.async.multimem.shared::cta.mbarrier::complete_tx::16B.mbarrier::report::fabric"
    ".relaxed.sys.add.bf16 [r, d], [s], t, [u]; fabric.submit;",
    "fp4 conversion": ".reg .b8 b; cvt.rn.satfinite.e2m1x2.f32 b, r, s;",
    "wide multicast": "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster::32b.b64 "
    "[r], r;",
    "oversized memory": "tcgen05.alloc.exclusive.cta_group::1.sync.aligned.shared::cta.b32 [r], 576;",
    "launch control": "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
    ".multicast::cluster::all.b128 [r], [s];",
}
PROBES["tma scales"] = PROBES["tma load"]
PROBES |= {f"tcgen05.mma {x} m64": PROBES[f"tcgen05.mma {x}"] for x in ("f16", "tf32", "f8", "i8")}
PROBES |= {f"tcgen05.mma {x}": PROBES[f"tcgen05.mma {x.split()[0]}"] for x in ("f8 k64", "mxfp8 k64")}
PROBES |= {f"tcgen05.mma {x} k128": PROBES[f"tcgen05.mma {x}"] for x in ("mxfp4", "nvfp4")}


def source_of(name):
    registers = ".reg .b32 r, s, t, u; .reg .b64 d; .reg .b16 h; .reg .pred p;"
    return f'extern "C" __global__ void probe() {{ asm volatile("{{ {registers} {PROBES[name]} }}"); }}'
