"""Few queries against a cache: packed heads, split keys, pages and latent attention."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.emulator import emulate
from tests.support import assert_matches, axis, build_quietly, by_rule, choosing, f32, simulated, with_feature
from tests.support.attention_checks import assert_close, normal_inputs
from tests.support.attention_reference import attend
from tests.support.decode_checks import assert_one_pass, check_decode, tiles_of
from tilesched.schedules import attention, decode, mla_decode

pytestmark = pytest.mark.first_case_quick
WHOLE = choosing(parts=1)


def test_padding_has_no_effect(execute):
    check_decode(execute, [32, 64, 96, 48], 4, 128, 64, kv_heads=1)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (8, 2), (14, 2)])
def test_a_group_of_heads_reads_each_key_once(heads, kv_heads, execute):
    s = check_decode(execute, [0, 1, 203], heads, 256, 128, kv_heads=kv_heads, lse=True)
    assert tiles_of(s) == 3 * kv_heads


@pytest.mark.parametrize("parts", [2, 3])
def test_split_kv_of_very_uneven_lengths(parts, execute):
    s = check_decode(execute, [0, 1, 1001, 128], 4, 1024, 32, kv_heads=1, lse=True, chooser=choosing(parts=parts))
    assert tiles_of(s) == 4 * parts


def test_keys_are_split_only_where_tiles_are_few():
    few, many = (by_rule(decode(batch, 32, length, 128, kv_heads=8)) for batch, length in ((1, 8192), (512, 1024)))
    assert tiles_of(few) > few.target.device.sms * 0.9
    assert tiles_of(many) == 512 * 8


def test_lengths_beyond_the_cache_are_clipped(execute):
    check_decode(execute, [-5, 2**31 - 1], 4, 200, 64, kv_heads=1, page=16)


@pytest.mark.parametrize("page", [1, 16, 48, 64, 256])
def test_shuffled_pages(page, execute):
    check_decode(execute, [0, 1, 523 if page > 1 else 131], 4, 530, 64, kv_heads=2, page=page)


@pytest.mark.parametrize(
    ("tokens", "heads", "layout"), [(2, 8, "bhld"), (3, 6, "blhd"), (8, 2, "bhld"), (8, 32, "blhd")]
)
def test_new_tokens_are_causal_among_themselves(tokens, heads, layout, execute):
    options = {"kv_heads": 2, "tokens": tokens, "page": 32, "layout": layout, "lse": True}
    s = check_decode(execute, [1, tokens, 130], heads, 1024, 64, chooser=WHOLE, **options)
    assert tiles_of(s) == 3 * 2


@pytest.mark.parametrize("options", [{"window": 100}, {"softcap": 2, "dtype": "float16"}, {"value_dim": 40}], ids=str)
def test_options(options, execute):
    check_decode(execute, [2, 555], 4, 640, 72, kv_heads=1, tokens=2, page=64, **options)


@pytest.mark.parametrize(("tokens", "counts"), [(140, [0, 1, 133]), (8, [0, 1, 5])])
def test_chunked_prefill(tokens, counts, execute):
    check_decode(execute, [7, 1, 300], 2, 320, 64, kv_heads=1, page=32, tokens=tokens, counts=counts)


@pytest.mark.parametrize(("length", "page", "sizes"), [("n", None, {"n": 400}), ("n", 16, {"n": 25, "pages": 40})])
def test_any_batch_and_cache(length, page, sizes, execute):
    options = {"kv_heads": 2, "page": page, "chooser": choosing(parts=4)}
    check_decode(execute, [0, 333], 4, length, 64, sizes={"batch": 2, **sizes}, **options)


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (16, {"page": 64}),
        (16, {"tokens": 2, "layout": "blhd", "chooser": WHOLE}),
        (128, {"page": 16}),
    ],
)
def test_latent_attention(heads, options, execute):
    s = check_decode(execute, [0, 1, 141], heads, 256, 576, latent=True, **options)
    loads = [op for op in s.program.operations.values() if "KV" in op.sources]
    assert len(loads) == 1


def test_a_narrow_latent_cache(execute):
    check_decode(execute, [1, 300], 8, 320, 96, latent=True, value_dim=64, page=64)


CASES = {
    "split pages": ([0, 1, 419], 4, 512, 64, {"kv_heads": 1, "tokens": 2, "page": 16, "chooser": choosing(parts=2)}),
    "chunks": ([1, 200], 1, 256, 64, {"page": 64, "tokens": 70, "counts": [1, 66]}),
    "latent": ([0, 1, 77], 16, 128, 576, {"latent": True, "page": 64, "chooser": WHOLE}),
    "split latent": ([0, 1, 277], 16, 512, 576, {"latent": True, "page": 64, "chooser": choosing(parts=2)}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", ["sm_80", "sm_100a"])
@pytest.mark.slow
def test_other_targets(target, case):
    *extents, options = CASES[case]
    check_decode(emulate, *extents, target=target, **options)


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", ["sm_100a", "sm_103a"])
def test_in_the_simulator(target, case):
    *extents, options = CASES[case]
    check_decode(simulated, *extents, target=target, **options)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("target", "case"),
    [
        pytest.param("sm_100a", "split pages", marks=pytest.mark.slow),
        pytest.param("sm_103a", "chunks", marks=pytest.mark.slow),
        ("sm_100a", "split latent"),
    ],
)
def test_in_the_simulator_with_the_shortest_step(target, case):
    """Whose code it compiles fastest."""
    *extents, options = CASES[case]
    otherwise = options.get("chooser", choosing())

    def chooser(name, offered):
        return min(offered) if name.startswith("step") else otherwise(name, offered)

    check_decode(simulated, *extents, target=target, **options | {"chooser": chooser})


@pytest.mark.parametrize(
    "operator", [decode(1, 32, 32768, 128, kv_heads=8), mla_decode(64, 128, 4096, page=64)], ids=["split", "latent"]
)
@pytest.mark.slow
def test_serving_sizes_neither_spill_nor_serialise(operator):
    report = str(build_quietly(by_rule(operator, target=with_feature("wgmma", "sm_90a"))).report())
    assert "warning" not in report


@pytest.mark.parametrize("keys", [1, 700])
def test_plain_attention_with_one_query_is_packed_and_split_too(keys, execute):
    operator = attention(1, 8, 1, 64, kv_heads=2, kv_length="keys")
    assert_one_pass(s := by_rule(operator, chooser=choosing(parts=4)))
    assert tiles_of(s) == 2 * 4
    inputs = normal_inputs(operator, {"keys": keys}).values()
    assert_close(execute(s, *inputs), *attend(*inputs)[:2])


def test_a_users_own_declaration(execute):
    """No axis for tokens, stages that look the pages up, and a division before the second matmul."""
    Q, table, used = (te.placeholder(*x) for x in (((2, 8, 64), "float16"), ((2, 20), "int32"), ((2,), "int32")))
    pools = [te.placeholder((40, 16, 2, 64), "float16") for _ in range(2)]

    def in_order(pool):
        return te.compute((2, 2, 320, 64), lambda b, g, j, d: pool[table[b, j // 16], j % 16, g, d])

    def over_keys(reducer, b, term):
        return reducer(term(j := axis(used[b], "j")), axis=j)

    (K, V), d = map(in_order, pools), axis(64, "d")
    S = te.compute((2, 8, 320), lambda b, h, j: te.sum(f32(Q[b, h, d]) * f32(K[b, h // 4, j, d]), axis=d))
    peak = te.compute((2, 8), lambda b, h: over_keys(te.max, b, lambda j: S[b, h, j]))
    E = te.compute(S.shape, lambda b, h, j: te.exp(S[b, h, j] - peak[b, h]))
    total = te.compute((2, 8), lambda b, h: over_keys(te.sum, b, lambda j: E[b, h, j]))
    P = te.compute(S.shape, lambda b, h, j: E[b, h, j] / total[b, h])
    Y = te.compute(Q.shape, lambda b, h, e: over_keys(te.sum, b, lambda j: P[b, h, j] * f32(V[b, h // 4, j, e])))
    operator = ts.Operator([Q, *pools, table, used], [Y])

    assert_one_pass(s := by_rule(operator, chooser=WHOLE))
    assert tiles_of(s) == 2 * 2
    rng = np.random.default_rng(0)
    q, k, v = (np.float16(rng.standard_normal(shape) / 2) for shape in ((2, 8, 64), *[(40, 16, 2, 64)] * 2))
    inputs = q, k, v, np.int32(rng.permutation(40).reshape(2, 20)), np.int32([301, 5])
    assert_matches(execute(s, *inputs), ts.interpret(operator, *inputs), 2.0**-8)


@pytest.mark.gpu
def test_one_graph_serves_a_growing_cache():
    torch = pytest.importorskip("torch")
    kernel = build_quietly(by_rule(operator := decode(1, 8, 2048, 64, kv_heads=2, dtype="float16")))
    q, k, v, _ = normal_inputs(operator).values()
    tensors = [torch.from_numpy(x).cuda() for x in (q, k, v, np.int32([0]))]
    kernel(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(*tensors)
    for length in (1, 2, 129, 2048):
        tensors[-1].fill_(length)
        graph.replay()
        assert_close(result.cpu().numpy(), *attend(q, k[:, :, :length], v[:, :, :length])[:2])
