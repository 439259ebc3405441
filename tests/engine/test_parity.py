"""Every engine against the model's plain forward pass, which has no cache, padding or batch."""

import copy
import math
import random
from functools import reduce

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import configs, random_model

from glassformer.config.model import ModelConfig
from glassformer.decode import graphed
from glassformer.decode.eager import EagerEngine
from glassformer.decode.fast import native, program, workspace
from glassformer.decode.fast.engine import FastEngine
from glassformer.decode.fast.layout import Format, OpKind
from glassformer.decode.fast.program import Program
from glassformer.decode.fast.quantize import quantize
from glassformer.decode.fast.record import mechanism_without_kernel, record
from glassformer.decode.fast.rounding import encode, shapes_of
from glassformer.decode.fast.steps import RecordedStep
from glassformer.decode.graphed import GraphedEngine, can_be_graphed
from glassformer.errors import UserError
from glassformer.model.experts import Choice
from glassformer.model.lora import add_lora


def fp32(model):
    return FastEngine(model.config, record(model))


def int8(model, format=Format.INT8):
    steps = record(model)
    quantize(model, steps, format)
    return FastEngine(model.config, steps)


def int4(model):
    return int8(model, Format.INT4)


ENGINES = [EagerEngine, GraphedEngine, fp32]
# Wider than every tile and block, and a multiple of none.
ODD = ModelConfig(
    vocab_size=211,
    d_model=100,
    n_layers=2,
    n_heads=6,
    n_kv_heads=2,
    head_dim=70,
    d_ff=203,
    context=700,
)
EXPERTS = {"count": 5, "active": 2, "d_ff": 101, "shared": 1}
PAIRS = range(ODD.d_head // 2)
LONG_ROPE = {"kind": "longrope", "factor": 4, "original_context": 12}
LONG_ROPE |= {"short_factors": [1 + i / 9 for i in PAIRS], "long_factors": [5 + i for i in PAIRS]}


@torch.no_grad()
def plain_logits(model, row, source=None):
    device = model.head.weight.device
    ids, source = (x and torch.tensor([x], device=device) for x in (row, source))
    return model(ids, source=source)[0, -1].float().cpu().numpy()


def check_session(engine, model, seed, tolerance, n_rows=3, longest_feed=5, n_feeds=8):
    """Ragged and single feeds, between which rows are dropped, repeated and reordered."""
    config, draw = model.config, random.Random(seed)

    def tokens(most):
        return draw.choices(range(19), k=draw.randint(1, most))

    sources = [tokens(longest_feed) for _ in range(n_rows)] if config.has_encoder else None
    state, rows = engine.start(n_rows, sources), [[] for _ in range(n_rows)]
    for turn in range(n_feeds):
        new = [tokens(longest_feed if turn in (0, 4) else 1) for _ in rows]
        rows = [row + more for row, more in zip(rows, new, strict=True)]
        logits = state.feed(new)
        expected = [plain_logits(model, row, sources and sources[i]) for i, row in enumerate(rows)]
        np.testing.assert_allclose(logits, expected, atol=tolerance * np.abs(expected).max())
        if draw.random() < 0.6:
            kept = draw.choices(range(len(rows)), k=draw.randint(1, n_rows + 2))
            state.select(kept)
            rows, sources = [rows[i] for i in kept], sources and [sources[i] for i in kept]


def with_plain_cache(config):
    scaling = None if config.latent else config.rope_scaling  # which may fit that width alone
    return config.replace(latent=None, linear_attention=None, rope_scaling=scaling)


def for_kernels(config):
    """Less whatever the kernels lack, so that no draw is wasted."""
    config = with_plain_cache(config).replace(segments=0)
    return config.replace(rope_scaling=None) if mechanism_without_kernel(config) else config


def for_graphs(config):
    config = with_plain_cache(config).replace(experts=None, relative_bias=None)
    return config if can_be_graphed(config) else config.replace(rope_scaling=None)


@pytest.mark.parametrize(
    ("make", "fit"), [(EagerEngine, None), (GraphedEngine, for_graphs), (fp32, for_kernels)]
)
@given(configs(), st.integers(0, 99))
def test_logits_agree_over_random_configs(make, fit, config, seed):
    model = random_model(fit(config) if fit else config)
    check_session(make(model), model, seed, 5e-5)


def widened(config):
    """Rounding errors average out only over many channels."""
    return config.replace(d_model=48, head_dim=config.d_head, encoder_heads=None)


def with_choices_fixed(model):
    """Rounding may tip a close choice of experts, after which the logits are not near at all."""
    for module in model.modules():
        if isinstance(module, Choice):
            module.bias = 2.0 * torch.randperm(module.mixture.count)
    return model


@given(configs(later=False), st.integers(0, 99))
def test_int8_stays_near(config, seed):
    model = random_model(config.replace(d_model=48))
    check_session(int8(model), model, seed, 0.06)


HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 5)


def levels_of(fields, n_rows):
    """The codes as numbers, one row for each of the matrix's."""
    codes = fields["codes"]
    if "run_scales" in fields:
        nibbles = torch.stack([codes & 15, codes >> 4], dim=-2) - 8.0  # panel, run, 4, row, 2, 4
        levels = nibbles.flatten(4) * fields["run_scales"][:, :, None, :, None]
    else:
        levels = codes - 128.0
    return levels.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)[:n_rows]


def with_weights_of_its_codes(model, format):
    steps = record(model)
    layers = [(x.settings.get("weight"), x) for step in steps for x in step.experts or [step]]
    quantize(model, steps, format)
    linears = {x.weight: x for x in model.modules() if isinstance(x, torch.nn.Linear)}
    for weight, step in layers:
        if "codes" in (fields := step.settings):
            levels = levels_of(fields, len(weight))
            unmixed = (levels.reshape(-1, 32) @ HADAMARD).view_as(levels)[:, : weight.shape[1]]
            weight.data = unmixed * fields["row_scales"][:, None] * fields["column_scales"]
            if "bias" in fields:
                bias = fields["bias"] - weight.data @ fields["typical"]
                linears[weight].bias = torch.nn.Parameter(bias)
    return FastEngine(model.config, steps)


@pytest.mark.parametrize("format", [Format.INT8, Format.INT4])
@pytest.mark.parametrize("n_tokens", [1, 3, 6, 9, 77])  # each size of tile, and two blocks
def test_a_quantized_product_is_that_of_the_codes_and_the_rounded_inputs(format, n_tokens):
    torch.manual_seed(n_tokens)
    weight, x = torch.randn(131, 96), torch.randn(n_tokens, 96)
    weight[:2], x[0] = 0, 0
    weight[0, 0], weight[1, 0], x[0, 0] = 1, -1, 1  # all levels are the largest, once mixed
    shapes = shapes_of(*weight.shape, format)
    fields = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in shapes.items()}
    encode(weight, None, fields)
    del fields["typical_output"]
    given = RecordedStep(None, "head", 96)
    settings = {"depth": 96, "format": format, **fields}
    layer = workspace.Workspace(
        Program([given, RecordedStep(OpKind.LINEAR, "head", 131, (given,), settings)], {})
    )
    layer.run(x.numpy())

    runs = (x * fields["column_scales"]).double().view(-1, 32) @ HADAMARD.double()
    steps = runs.abs().amax(dim=1, keepdim=True) / 127
    rounded = ((runs / steps).nan_to_num().round() * steps).view_as(x).float()
    expected = rounded @ levels_of(fields, 131).T * fields["row_scales"]
    np.testing.assert_allclose(layer.result, expected, atol=2e-5 * float(expected.abs().max()))


# The plain forward pass does not round its inputs.
@pytest.mark.parametrize("format", [Format.INT8, Format.INT4])
@settings(max_examples=7)
@given(configs(), st.integers(0, 99))
def test_a_quantized_engine_is_the_model_that_its_codes_stand_for(format, config, seed):
    model = with_choices_fixed(random_model(widened(for_kernels(config))))
    check_session(with_weights_of_its_codes(model, format), model, seed, 0.05)


@pytest.mark.parametrize("threads", [1, 3])
def test_int4_with_long_rows_of_awkward_sizes(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(workspace, "_PRODUCTS_PER_THREAD", 1)
    model = with_choices_fixed(random_model(ODD.replace(experts=EXPERTS)))
    engine = with_weights_of_its_codes(model, Format.INT4)
    check_session(engine, model, 0, 0.03, longest_feed=330, n_feeds=3)


def test_int4_is_nearer_to_a_matrix_than_llama_cpps_q4_0_in_fewer_bytes():
    model = random_model(ODD.replace(d_model=256, n_layers=1, tie_embeddings=False))
    weight = model.head.weight.detach().clone()
    kind = gguf.GGMLQuantizationType.Q4_0
    packed = gguf.quantize(weight.numpy(), kind)
    their_error = (torch.from_numpy(gguf.dequantize(packed, kind)) - weight).norm()
    with_weights_of_its_codes(model, Format.INT4)
    assert (model.head.weight - weight).norm() < their_error
    shapes = shapes_of(4096, 4096, Format.INT4).values()
    n_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)
    assert n_bytes / 4096**2 < packed.nbytes / weight.numel()


@pytest.mark.parametrize("make", [int8, int4])
def test_a_damaged_weight_is_not_rounded_away(make):
    model = random_model(ODD.replace(n_layers=1))
    model.decoder.blocks[0].ffn.down.weight.data[5, 7] = torch.nan
    assert np.isnan(make(model).start(1).feed([[1, 2]])).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_give_the_bits_that_they_give_when_widened_first(dtype, monkeypatch):
    monkeypatch.setattr(program, "MOST_COPIED", 0)
    narrow = random_model(ODD.replace(n_encoder_layers=1, experts=EXPERTS)).to(dtype)
    narrow.head.weight.data[0, :3] = torch.tensor([6e-8, -1e-6, 60_000])  # fp16's extremes
    engines = fp32(narrow), fp32(copy.deepcopy(narrow).float())
    for n in (1, 3, 30):  # each takes another way through the kernel
        found = [x.start(1, [[4, 5]]).feed([list(range(n))]) for x in engines]
        assert np.array_equal(*found)
    held = {x.data_ptr() for x in engines[0].programs["head"].tensors}
    assert narrow.head.weight.data_ptr() in held or not native.reads_fp16()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("make", "tolerance"), [(fp32, 5e-5), (int8, 0.04)])
@pytest.mark.parametrize(
    "changes",
    [
        {"window": 37, "window_layers": [1], "experts": EXPERTS, "score_cap": 2, "sinks": True},
        {"n_encoder_layers": 1, "relative_bias": {"buckets": 32, "max_distance": 128}},
    ],
)
def test_long_rows_of_awkward_sizes(make, tolerance, changes, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(workspace, "_PRODUCTS_PER_THREAD", 1)
    model = random_model(ODD.replace(**changes))
    if make is int8:
        with_choices_fixed(model)
    check_session(make(model), model, 0, tolerance, longest_feed=330, n_feeds=5)


@pytest.mark.parametrize("make", ENGINES)
@pytest.mark.parametrize("window", [None, 5])
def test_greedy_output_is_the_models_up_to_the_end_of_the_context(make, window, monkeypatch):
    monkeypatch.setattr(graphed, "SMALLEST_CACHE", 4)  # so that it is outgrown
    model = random_model(ODD.replace(context=40, window=window))
    state, row = make(model).start(1), [3]
    while len(row) <= 40:
        token = int(state.feed([row[-1:]]).argmax())
        assert token == plain_logits(model, row).argmax()
        row.append(token)
    with pytest.raises(UserError, match="41 tokens"):
        state.feed([row[-1:]])


@pytest.mark.parametrize("make", [EagerEngine, fp32])
def test_rows_outgrow_the_original_context_of_long_rope_each_in_its_own_time(make):
    window_rope = {"theta": 50, "scaling": LONG_ROPE | {"original_context": 7}}
    config = ODD.replace(
        rope_scaling=LONG_ROPE, window=4, window_layers=[0], window_rope=window_rope
    )
    model = random_model(config)
    for seed in range(3):
        check_session(make(model), model, seed, 5e-5, longest_feed=9, n_feeds=10)


@pytest.mark.parametrize("make", [fp32, int8])
def test_an_expert_that_no_token_visits_is_not_read(make):
    model = with_choices_fixed(random_model(ODD.replace(experts=EXPERTS, n_layers=1)))
    engine = make(model)
    expected = engine.start(1).feed([[1, 2, 3]]).copy()
    for layers in engine.programs["target"].experts:
        for idle in model.decoder.blocks[0].ffn.router.choice.bias.argsort()[:3]:
            layers[idle].weight = layers[idle].codes = None  # to read either would be a crash
    assert np.array_equal(engine.start(1).feed([[1, 2, 3]]), expected)


def test_a_router_that_gives_nan_gives_logits_of_nan():
    groups = {"count": 6, "groups": 3, "active_groups": 2}
    model = random_model(ODD.replace(experts=EXPERTS | groups))
    model.decoder.blocks[0].ffn.router.logits.weight.data.fill_(torch.nan)
    assert np.isnan(fp32(model).start(2).feed([[1, 2], [3]])).all()


@pytest.mark.parametrize(("make", "most_copied"), [(fp32, 0), (fp32, 10**7), (int8, 0), (int4, 0)])
def test_a_rows_logits_do_not_depend_on_its_neighbours_by_a_single_bit(
    make, most_copied, monkeypatch
):
    monkeypatch.setattr(program, "MOST_COPIED", most_copied)
    config = ODD.replace(n_encoder_layers=1, experts=EXPERTS, rope_scaling=LONG_ROPE)
    engine = make(random_model(config))
    rows = [list(range(n, 3 * n)) for n in range(1, 12)]
    together = engine.start(len(rows), rows).feed(rows)
    for row, logits in zip(rows, together, strict=True):
        assert np.array_equal(engine.start(1, [row]).feed([row])[0], logits)


@pytest.mark.parametrize("make", [fp32, int8])
@pytest.mark.parametrize("window", [None, 37])
def test_a_long_prompt_gives_the_bits_of_its_tokens_read_one_by_one(make, window):
    engine, row = make(random_model(ODD.replace(window=window))), [n % 211 for n in range(300)]
    state = engine.start(1)
    for token in row:
        logits = state.feed([[token]])
    assert np.array_equal(engine.start(1).feed([row]), logits)


@pytest.mark.parametrize("scaling", [None, LONG_ROPE])
def test_a_text_is_scored_with_the_bits_of_its_tokens_read_one_by_one(scaling):
    engine, row = int8(random_model(ODD.replace(context=77, rope_scaling=scaling))), range(77)
    state = engine.start(1)
    for token, logits in zip(row, engine.logits_along(row), strict=True):
        assert np.array_equal(state.feed([[token]])[0], logits)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_huge_activations_and_scores(activation):
    model = random_model(ODD.replace(activation=activation, n_layers=1))
    with torch.no_grad():
        model.decoder.blocks[0].ffn.up.weight *= 100
        model.decoder.blocks[0].attention.q.weight *= 100
    check_session(fp32(model), model, 0, 1e-4)


def test_lora_is_recorded_with_no_rule_of_its_own():
    model = random_model(ODD.replace(experts=EXPERTS | {"dense_layers": [0]}))
    add_lora(model, 4)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            torch.nn.init.normal_(parameter, std=0.1)
    check_session(fp32(model), model, 0, 5e-5)


@pytest.mark.parametrize("make", ENGINES)
@pytest.mark.parametrize(("row", "fault"), [([211], "id 211"), ([1, -1], "id -1"), ([], "empty")])
def test_bad_rows_are_refused_and_leave_the_state_as_it_was(make, row, fault):
    model = random_model(ODD)
    state = make(model).start(2)
    state.feed([[1], [2]])
    with pytest.raises(UserError, match=fault):
        state.feed([[3], row])
    np.testing.assert_allclose(state.feed([[4], [5]])[0], plain_logits(model, [1, 4]), atol=1e-5)


@pytest.mark.parametrize("make", ENGINES)
def test_states_of_one_engine_are_independent(make):
    model = random_model(ODD)
    engine = make(model)
    check_session(engine, model, 0, 5e-5, n_rows=1)
    states = [engine.start(1), engine.start(1)]
    for turn in range(3):
        found = [state.feed([[turn + i]]) for i, state in enumerate(states)]
    np.testing.assert_allclose(found[0][0], plain_logits(model, [0, 1, 2]), atol=1e-5)
    np.testing.assert_allclose(found[1][0], plain_logits(model, [1, 2, 3]), atol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 0.1)])
@settings(max_examples=12)
@given(configs(), st.integers(0, 99))
def test_cuda_graphs_agree_over_random_configs(dtype, tolerance, config, seed):
    model = random_model(widened(for_graphs(config))).to("cuda", dtype)
    engine = GraphedEngine(model)
    check_session(engine, model, seed, tolerance)
    assert engine.spare.graph is not None


@pytest.mark.parametrize("count", [1, 5, 211])
def test_likeliest_tokens_are_those_of_a_sort(count):
    state = fp32(random_model(ODD)).start(7)
    logits = state.feed([[row] for row in range(7)])
    logits *= 40
    logits[6, 100] = np.nan
    logits[5, 3:80:16] = 1000 + np.arange(5)  # the best five are all in one lane
    expected = torch.from_numpy(logits[:6]).log_softmax(-1).topk(count)
    values, ids = state.likeliest(count)
    np.testing.assert_allclose(values[:6], expected.values, atol=1e-4)
    assert np.array_equal(ids[:6], expected.indices)
    assert np.isnan(values[6]).all()
