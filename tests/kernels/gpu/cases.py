"""Each Triton kernel against the reference. `test_kernels.py` runs this file; to run it alone:

TRITON_INTERPRET=1 pytest tests/kernels/gpu/cases.py   # on the CPU
pytest tests/kernels/gpu/cases.py                      # on a card
"""

import itertools
import math
import os
from dataclasses import replace

import pytest
import torch
import triton

from loadtest.benchmarks.shapes import random_quantised
from streamsvc_kernels import constants, gpu, ops, reference
from streamsvc_kernels.constants import PAGE_SIZE
from streamsvc_kernels.gpu import decode, matrices, prefill
from streamsvc_kernels.matrix import FloatMatrix, Layout, StackedMatrix
from tests.engine.checkpoints import engine_over, generate, load_model, tensor_runner, write_checkpoint
from tests.kernels.gpu.encodings import ENCODINGS

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# The interpreter's bf16 arithmetic is not a card's.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
NO_WINDOW = 40960

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
needs_card = pytest.mark.skipif(INTERPRETED, reason="needs a CUDA card")
# numpy reports the infinities that the kernels compute on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def seeded_with_poisoned_scratch(monkeypatch):
    """Fresh memory is often zero, which would hide a read of scratch that no program wrote."""

    def poisoned(self, *shape, **options):
        empty = new_empty(self, *shape, **options)
        return empty.fill_(math.nan if empty.is_floating_point() else torch.iinfo(empty.dtype).max // 2)

    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fast_calls_in_the_interpreter(monkeypatch):
    """The interpreter patches `triton.language` anew at every call of a jitted function, even `tl.sum`.

    That takes most of its time. Once in a launch, for each module that has such functions, is enough.
    """
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction

    original_launch = InterpretedFunction.run
    original_call = InterpretedFunction.__call__
    patched_modules = set()

    def launch(self, *args, **kwargs):
        patched_modules.clear()
        return original_launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*args, **kwargs)
        patched_modules.add(self.fn.__module__)
        return original_call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture(autouse=True)
def loops_in_the_old_interpreter(monkeypatch):
    """Triton 3.6 takes a loop's bound as `int(array)`, which numpy 2.4 refuses."""
    if INTERPRETED and triton.__version__.startswith("3.6."):
        from triton.runtime import interpreter

        def patch_tensor(tensor, scope):
            original(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        original = interpreter._patch_lang_tensor
        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def indices(values):
    """An int32 tensor that is off 16-byte alignment, like a slice of the engine's buffers."""
    values = torch.as_tensor(values, dtype=torch.int32)
    return torch.cat([values.new_zeros(1), values.flatten()]).to(DEVICE)[1:].view(values.shape)


def assert_close(actual, expected, equal_nan=False):
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=equal_nan)


@every_dtype
@pytest.mark.parametrize("hidden", [1, 24, 576, 5120])
@pytest.mark.parametrize("updated", [False, True])
def test_add_rms_norm(updated, hidden, dtype):
    x, residual = randn(2, 3, hidden, dtype=dtype)
    x = x if updated else None
    weight = randn(hidden, dtype=dtype)
    expected_residual = residual.clone()
    expected = reference.add_rms_norm(x, expected_residual, weight, 1e-2)
    assert_close(gpu.add_rms_norm(x, residual, weight, 1e-2), expected)
    assert torch.equal(residual, expected_residual)


@every_dtype
@pytest.mark.parametrize("inner", [7, 1536])
def test_silu_mul(inner, dtype):
    gate_up = randn(3, 2 * inner, dtype=dtype) * 4
    gate_up[0, :2] = torch.tensor([-200, 200])
    assert_close(gpu.silu_mul(gate_up), reference.silu_mul(gate_up))


HALF = DTYPES[-1]


def quantised(name, rows, columns, *, shuffled=False):
    matrix = random_quantised(ENCODINGS[name], rows, columns, torch.device(DEVICE))
    return replace(matrix, input_order=torch.randperm(columns).int().to(DEVICE)) if shuffled else matrix


def check_linear(weight, tokens, dtype=HALF, *, biased=False):
    x = randn(tokens, weight.columns, dtype=dtype)
    bias = randn(weight.rows, dtype=dtype) if biased else None
    result = gpu.linear(x, weight, bias)
    assert_close(result, reference.linear(x, weight, bias))
    if not INTERPRETED:
        assert torch.equal(gpu.linear(x, weight, bias), result)


@pytest.mark.parametrize("name", ENCODINGS)
def test_quantised_embed_and_linear(name):
    matrix = quantised(name, 70, 768)
    tokens = indices([69, 0, *range(3, 20), 3])
    # A card may fuse the scale's product with the offset's sum, and so round once less.
    torch.testing.assert_close(
        gpu.embed(tokens, matrix, torch.float32), matrix.dense()[tokens], atol=1e-7, rtol=0
    )
    check_linear(matrix, tokens=3)


@pytest.mark.parametrize(
    ("name", "rows", "columns", "tokens", "dtype"),
    [
        ("Q5_1", 5, 96, 1, torch.float16),  # the narrowest tiles, and one split
        ("Q4_K", 130, 256, 70, HALF),
        ("GPTQ", 64, 2304, 16, HALF),  # more tiles than splits
        ("FP8", 20, 640, 17, HALF),  # a short last split
        ("Q6_K", 300, 256, 193, HALF),
        ("Q8_0", 20, 64, 2, torch.float32),
    ],
)
def test_quantised_linear_on_each_path(name, rows, columns, tokens, dtype, monkeypatch):
    monkeypatch.setattr(matrices, "MAX_EXPANDED_WEIGHTS", 1)
    check_linear(quantised(name, rows, columns), tokens, dtype, biased=True)


def test_a_stack_of_unlike_matrices():
    floats = FloatMatrix.pack(randn(7, 512, dtype=HALF) / 50, Layout.ROWS)
    stack = StackedMatrix((quantised("GPTQ", 9, 512, shuffled=True), floats, quantised("Q6_K", 3, 512)))
    check_linear(stack, tokens=2, biased=True)
    check_linear(stack, tokens=200)
    tokens = indices([18, 0, 8, 9, 15, 16])
    assert_close(gpu.embed(tokens, stack, HALF), reference.embed(tokens, stack, HALF))


@needs_card
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K"])
def test_quantised_linear_at_a_real_shape(name):
    matrix = quantised(name, 6144, 4096)
    for tokens in (1, 100, 1000):
        check_linear(matrix, tokens)


# Query heads, KV heads and head size.
HEADS = [(2, 2, 8), (7, 1, 24), (9, 3, 64), (2, 1, 80), (8, 2, 128), (18, 1, 256)]
every_shape = pytest.mark.parametrize("shape", HEADS, ids=str)


@every_dtype
@every_shape
@pytest.mark.parametrize(("normed", "rotated"), [(False, True), (True, True), (False, False)])
def test_rope_and_store(normed, rotated, shape, dtype):
    heads, kv_heads, size = shape
    qkv = randn(4, (heads + 2 * kv_heads) * size, dtype=dtype)
    qk_norm = randn(2, size, dtype=dtype) if normed else None
    angles = randn(50, size // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], -1) if rotated else None
    inputs = (qkv, qk_norm, 1e-2, rotations, indices([49, 0, 7, 7]), indices([47, 0, 16, 21]))
    cache = torch.full((2, 3, kv_heads, PAGE_SIZE, size), math.nan, dtype=dtype, device=DEVICE)
    expected_cache = cache.clone()
    expected = reference.rope_and_store(*inputs, ops.KVCache(*expected_cache, NO_WINDOW))
    assert_close(gpu.rope_and_store(*inputs, ops.KVCache(*cache, NO_WINDOW)), expected)
    assert_close(cache, expected_cache, equal_nan=True)


def paged_cache(lengths, kv_heads, size, dtype):
    """Keys, values and block tables. Pages are shuffled, and every slot that no sequence owns is NaN."""
    width = max(lengths) // PAGE_SIZE + 2
    tables = torch.randperm(len(lengths) * width).view(-1, width)
    cache = torch.full((2, tables.numel(), kv_heads, PAGE_SIZE, size), math.nan)
    for table, length in zip(tables, lengths, strict=True):
        tokens = torch.arange(length)
        cache[:, table[tokens // PAGE_SIZE], :, tokens % PAGE_SIZE] = torch.randn(length, 2, kv_heads, size)
    return *cache.to(DEVICE, dtype), indices(tables)


def check_attention(kernel, q, keys, values, tables, lengths, *chunks_and_window):
    """The rows on either side of `out` must stay as they were."""
    actual, expected = torch.full((2, len(q) + 2, *q.shape[1:]), 7.0, dtype=q.dtype, device=DEVICE)
    kernel(q, keys, values, tables, lengths, *chunks_and_window, actual[1:-1])
    *chunks, window = chunks_and_window
    sequences = ops.Sequences(tables, lengths, chunks[0] if chunks else torch.arange(len(q) + 1))
    attended = reference.attention(q.flatten(1), ops.KVCache(keys, values, window), sequences)
    expected[1:-1] = attended.view(q.shape)
    assert_close(actual, expected)


def check_decode(lengths, window, shape, dtype):
    heads, kv_heads, size = shape
    q = randn(len(lengths), heads, size, dtype=dtype)
    cache = paged_cache(lengths, kv_heads, size, dtype)
    check_attention(decode.decode_attention, q, *cache, indices(lengths), window)


def check_prefill(chunks, window, shape, dtype):
    """`chunks` holds each sequence's cached and new tokens."""
    heads, kv_heads, size = shape
    lengths = [cached + new for cached, new in chunks]
    query_lens = [new for _, new in chunks]
    q = randn(sum(query_lens), heads, size, dtype=dtype)
    cache = paged_cache(lengths, kv_heads, size, dtype)
    starts = indices([0, *itertools.accumulate(query_lens)])
    check_attention(prefill.prefill_attention, q, *cache, indices(lengths), starts, max(query_lens), window)


@every_dtype
@every_shape
def test_decode_attention(shape, dtype, monkeypatch):
    monkeypatch.setattr(decode, "MAX_SPLITS", 4)  # the interpreter pays for unused splits too
    check_decode([1, 16, 131], NO_WINDOW, shape, dtype)


@every_dtype
@pytest.mark.parametrize("window", [1, 37, 200])
def test_decode_attention_in_a_window(window, dtype):
    check_decode([37, 333], window, (3, 1, 16), dtype)


@pytest.mark.parametrize("splits", [1, 3, 32])
def test_decode_attention_however_it_is_split(splits, monkeypatch):
    monkeypatch.setattr(decode, "TARGET_PROGRAMS", splits * 3)
    check_decode([128, 129, 900], NO_WINDOW, (3, 1, 16), torch.float16)


def test_decode_attention_gives_zeros_for_an_empty_sequence():
    q, out = randn(2, 1, 3, 16)
    decode.decode_attention(q, *paged_cache([0], 1, 16, torch.float32), indices([0]), NO_WINDOW, out)
    assert not out.any()


@every_dtype
@every_shape
def test_prefill_attention(shape, dtype):
    check_prefill([(0, 17), (35, 1), (14, 4)], NO_WINDOW, shape, dtype)


@pytest.mark.parametrize("window", [1, 19, 150, NO_WINDOW])
@pytest.mark.parametrize(("dtype", "new"), [(dtype, 140 if dtype.itemsize == 2 else 20) for dtype in DTYPES])
def test_prefill_attention_over_many_blocks(window, dtype, new):
    check_prefill([(171, new), (0, new)], window, (3, 1, 16), dtype)


@pytest.mark.parametrize("name", ["smollm3", "qwen3"])
def test_a_whole_model_agrees_in_steps_that_mix_prompts_and_decodes(name, tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "MAX_SPLITS", 2)
    write_checkpoint(tmp_path, name)
    model = load_model(tmp_path, device=torch.device(DEVICE))
    prompts = [[5, 6, 7], [*range(30)]]
    triton_engine = engine_over(tensor_runner(model, gpu), budget=20)
    reference_engine = engine_over(tensor_runner(model, reference), budget=20)
    assert generate(triton_engine, prompts, 3) == generate(reference_engine, prompts, 3)


@needs_card
def test_long_sequences_at_a_real_shape():
    check_decode([1, 5000, 20000, 77], NO_WINDOW, (32, 8, 128), torch.bfloat16)
    check_prefill([(3000, 1000), (0, 513)], NO_WINDOW, (32, 8, 128), torch.bfloat16)


@needs_card
def test_pages_past_two_to_the_31_elements():
    size = 128
    page = 2**31 // (PAGE_SIZE * size) + 1
    keys, values = torch.empty(2, page + 1, 1, PAGE_SIZE, size, dtype=torch.bfloat16, device=DEVICE)
    qkv = randn(1, 3 * size, dtype=torch.bfloat16)
    place = indices([0]), indices([page * 16]), ops.KVCache(keys, values, NO_WINDOW)
    q = gpu.rope_and_store(qkv, None, 0.0, randn(1, size), *place).view(1, 1, size)
    assert torch.equal(values[page, 0, 0], qkv[0, -size:])
    cache = (keys, values, indices([[page]]), indices([1]))
    check_attention(decode.decode_attention, q, *cache, NO_WINDOW)
    check_attention(prefill.prefill_attention, q, *cache, indices([0, 1]), 1, NO_WINDOW)


@every_dtype
@pytest.mark.parametrize("vocab_size", [11, 4999])
def test_mask_logits(vocab_size, dtype):
    logits = randn(3, vocab_size, dtype=dtype)
    masks = indices(torch.randint(-(2**31), 2**31, (3, -(-vocab_size // 32))))
    expected = logits.clone()
    gpu.mask_logits(logits, masks)
    reference.mask_logits(expected, masks)
    assert torch.equal(logits, expected)


def setting(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, penalties=None):
    """A row of `SamplingState.settings`. Penalties that must not be read are NaN."""
    if penalties is None:
        return [temperature, top_k, top_p, min_p, math.nan, math.nan, math.nan, 0]
    return [temperature, top_k, top_p, min_p, *penalties, 1]


SETTINGS = [
    setting(temperature=0),
    setting(temperature=0, top_k=5, top_p=0.5, penalties=(0.5, 0.3, 1.3)),
    setting(temperature=0.7),
    setting(temperature=1e-6),
    setting(temperature=0.6, top_k=20, top_p=0.95),
    setting(temperature=5, top_k=3),
    setting(temperature=5, top_k=8, top_p=0.4),
    setting(top_k=1),
    setting(temperature=3, top_k=200, top_p=0.2),
    setting(top_k=10**9),
    setting(top_p=0.6),
    setting(temperature=2, top_p=0.02),
    setting(top_p=0),
    setting(temperature=2, min_p=0.3),
    setting(min_p=1),
    setting(temperature=2, top_p=0.3, min_p=0.05),
    setting(temperature=1.5, top_k=40, top_p=0.8, min_p=0.1, penalties=(-0.5, 0.4, 1.5)),
]


def sampling_state(settings, vocab_size):
    """Counts and bias are garbage in the requests that must not read them."""
    settings = torch.tensor(settings, dtype=torch.float32)
    bias = torch.randn(len(settings), vocab_size)
    bias[settings[:, constants.ADJUSTED] == 0] = math.nan
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(settings),))
    counts = torch.randint(0, 6, bias.shape, dtype=torch.int32)
    return ops.SamplingState(*(tensor.to(DEVICE) for tensor in (settings, seeds, counts, bias)))


def check_sample(logits, settings):
    state = sampling_state(settings, logits.shape[1])
    expected_state = state._replace(counts=state.counts.clone())
    requests = indices(torch.randperm(len(logits)))
    positions = indices(torch.randint(10**5, (len(logits),)))
    expected = reference.sample(logits, requests, positions, expected_state)
    torch.testing.assert_close(gpu.sample(logits, requests, positions, state), expected)
    assert torch.equal(state.counts, expected_state.counts)


@every_dtype
@pytest.mark.parametrize("vocab_size", [11, 4999])
def test_sample(vocab_size, dtype):
    check_sample(randn(len(SETTINGS), vocab_size, dtype=dtype) * 3, SETTINGS)


def test_sample_keeps_or_cuts_equal_logits_together():
    check_sample(randn(len(SETTINGS), 1500).round(), SETTINGS)


def test_sample_with_most_tokens_masked():
    logits = torch.full((len(SETTINGS), 2500), -math.inf, device=DEVICE)
    logits[:, [700, 701, 1300, 2499]] = randn(len(SETTINGS), 4)
    check_sample(logits, SETTINGS)


def test_sample_from_the_largest_vocabulary():
    settings = [setting(0.6, top_k=20, top_p=0.95)] if INTERPRETED else SETTINGS * 4
    check_sample(randn(len(settings), 262144, dtype=DTYPES[-1]) * 3, settings)


@pytest.mark.parametrize("broken", [math.nan, math.inf, -math.inf])
def test_sample_stays_in_the_vocabulary_when_logits_are_broken(broken):
    settings = [setting(0), setting(), setting(top_p=0.5), setting(1, 20, 0.9, 0.1, (1, 1, 0))] * 2
    logits = randn(len(settings), 130)
    logits[:4] = broken
    logits[4:, ::3] = broken
    rows = indices(range(len(settings)))
    tokens = gpu.sample(logits, rows, rows, sampling_state(settings, 130))
    assert ((tokens >= 0) & (tokens < 130)).all()


def test_padded_rows_may_share_a_request_index():
    state = sampling_state([setting(temperature=0)], 50)
    spare = indices([0, 0, 0])
    logits = randn(3, 50)
    assert gpu.sample(logits, spare, spare, state).tolist() == logits.argmax(-1).tolist()
