"""Our own models in transformers and in llama.cpp."""

import json
import re
from dataclasses import replace

import gguf
import llama_cpp_programs as llama_cpp
import pytest
import tokenizers
import torch
import transformers
from hypothesis import assume, given, reject
from hypothesis import strategies as st
from model.test_settings import FIELDS, other_values
from strategies import configs, random_inputs, random_model
from tokenizers import AddedToken, normalizers
from twins import (
    AWKWARD,
    VOCAB_SIZE,
    assert_continues_alike,
    greedy,
    open_in_transformers,
    small_tokenizer,
    their_logits,
)

from glassformer import ModelConfig, UserError, export, load
from glassformer.config.mechanisms import Experts, RopeScaling
from glassformer.config.presets import PRESETS
from glassformer.families.registry import RUNNABLE, find_family
from glassformer.families.rope import yarn_gain
from glassformer.store.bundle import Bundle
from glassformer.store.export_gguf import write_gguf
from glassformer.store.folder import save_folder
from glassformer.store.gguf_shapes import gguf_architecture
from glassformer.text.chat import DEFAULT_TEMPLATE, encode_chat, for_chat, for_training, render_chat
from glassformer.text.tokenizer import Tokenizer

LLAMA = ModelConfig(VOCAB_SIZE, 32, 2, 2, 48, 256, dropout=0.1)
BART = LLAMA.replace(n_encoder_layers=1, activation="gelu", tie_embeddings=True).replace(
    **find_family("bart").fixed
)
YARN = RopeScaling(4, 1, 32, 64, "yarn", attention_factor=yarn_gain(4))
LONG_ROPE = RopeScaling(4, 0, 0, 8, "longrope", 1.2, short_factors=(1, 2), long_factors=(3, 9))
DECODERS = {
    "llama": LLAMA.replace(n_kv_heads=1, bias="all", rope_scaling=RopeScaling(8, 1, 4, 16)),
    "qwen2": LLAMA.replace(bias="qkv", rope_theta=100),
    "qwen3": LLAMA.replace(qk_norm=True, head_dim=32, tie_embeddings=True, vocab_size=384),
    "gpt2": PRESETS["tiny-gpt"].replace(vocab_size=VOCAB_SIZE, d_ff=96, context=256),
    "smollm3": LLAMA.replace(n_layers=4, unrotated_layers=[3], rope_scaling=YARN),
    "gemma3": PRESETS["tiny-gemma"].replace(
        **{"vocab_size": VOCAB_SIZE, "n_layers": 3, "window": 4, "window_layers": [0, 2]},
        **{"qk_norm": True, "score_cap": None, "logit_cap": 2, "attention_scale": 0.5},
        rope_scaling=RopeScaling(8, kind="linear"),
        window_rope={"theta": 30},
    ),
    "phi3": LLAMA.replace(n_kv_heads=1, rotary_share=0.25, rope_scaling=LONG_ROPE),
    "qwen3moe": LLAMA.replace(qk_norm=True, experts=Experts(count=4, active=2, d_ff=32)),
}
PROMPT = "Hello, 明月 and   runs of spaces"


def bundle_of(config, tokenizer=None):
    tokenizer = tokenizer or small_tokenizer(end_sources=config.has_encoder)
    return Bundle(random_model(config), tokenizer)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_transformers_reads_our_decoder_and_its_tokenizer(family, cli, tmp_path):
    bundle = bundle_of(DECODERS[family], for_chat(small_tokenizer()))
    save_folder(bundle, tmp_path / "ours")
    result = cli("export", tmp_path / "ours", "--to", "HF", "--out", tmp_path / "hf", "--json")
    assert json.loads(result.out)["family"] == family
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    for text in AWKWARD:
        ids = theirs(text).input_ids
        assert ids == bundle.tokenizer.encode_prompt(text)
        assert theirs.decode(ids) == text
    messages = [{"role": "user", "content": AWKWARD[1]}]
    chat = theirs.apply_chat_template(messages, add_generation_prompt=True)
    assert chat["input_ids"] == encode_chat(bundle.tokenizer, messages)
    assert_continues_alike(bundle.model, open_in_transformers(tmp_path / "hf"), ids, n_tokens=8)
    back = load(tmp_path / "hf").tokenizer
    assert replace(back, backend=bundle.tokenizer.backend) == bundle.tokenizer


@pytest.mark.parametrize(
    "changes", [{}, {"positions": "sinusoidal_halves", "embedding_norm": False}], ids=str
)
def test_transformers_translates_a_padded_batch_as_we_do(changes, tmp_path):
    bundle = bundle_of(BART.replace(**changes))
    export(bundle, "hf", tmp_path)
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        AWKWARD[:2], padding=True, return_tensors="pt"
    )
    written = open_in_transformers(tmp_path).generate(**batch, max_new_tokens=25)
    for row, source in zip(written, bundle.tokenizer.encode_sources(AWKWARD[:2]), strict=True):
        start = [bundle.tokenizer.start_id]
        assert row.tolist() == start + greedy(bundle.model, start, 25, torch.tensor([source]))


@pytest.mark.parametrize(
    ("preset", "family"),
    [
        ("tiny-moe", "mixtral"),
        ("tiny-latent", "deepseek_v3"),
        ("tiny-linear", "qwen3_5_text"),
        ("tiny-gemma", "gemma2"),
        ("tiny-neox", "gpt_neox"),
        ("tiny-t5", "t5"),
        ("tiny-bert", "bert"),
    ],
)
def test_a_preset_exports_to_the_family_that_it_is_modelled_on(preset, family, tmp_path):
    bundle = bundle_of(PRESETS[preset])
    assert export(bundle, "hf", tmp_path).family == family
    ids, source = random_inputs(bundle.model.config, length=20)
    logits, expected = bundle.model(ids, source=source), open_in_transformers(tmp_path)
    torch.testing.assert_close(logits, their_logits(expected, ids, source), atol=2e-4, rtol=0)
    assert torch.equal(load(tmp_path, "cpu").model(ids, source=source), logits)


@given(
    config=configs(dropout=True, encoder_only=True),
    family=st.sampled_from(RUNNABLE),
    spare=st.sampled_from([0, 2]),
)
def test_whatever_fits_a_family_computes_the_same_there(config, family, spare, tmp_path_factory):
    if not config.encoder_heads:
        config = config.replace(head_dim=config.d_head, d_model=config.d_model + spare)
    misfits = find_family(family).misfits(config)
    assume("n_encoder_layers" not in misfits)
    needs = {key: needed for key, (_, needed) in misfits.items()}
    try:
        config = config.replace(**needs)
        model, folder = random_model(config), tmp_path_factory.mktemp("hf")
        export(Bundle(model, small_tokenizer()), "hf", folder)
    except UserError:
        reject()
    ids, source = random_inputs(config)
    expected = their_logits(open_in_transformers(folder), ids, source)
    torch.testing.assert_close(model(ids, source=source), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("to", "config", "field"),
    [
        ("hf", LLAMA.replace(norm_placement="post"), "norm_placement"),
        ("hf", LLAMA.replace(head_bias="learned"), "head_bias"),
        ("hf", LLAMA.replace(positions="none"), "positions"),
        ("hf", LLAMA.replace(n_encoder_layers=1), "positions.*tiny-t5"),
        ("hf", BART.replace(n_encoder_layers=0), "opt, needs.*embedding_norm"),
        ("gguf", LLAMA.replace(scale_embeddings=True), "scale_embeddings"),
        ("gguf", LLAMA.replace(window=8), "window"),
        ("gguf", DECODERS["gpt2"].replace(activation="relu"), "activation"),
        ("gguf", BART, "n_encoder_layers"),
        ("gguf", PRESETS["tiny-bert"], "encoder_only"),
        ("gguf", PRESETS["tiny-gemma"], "score_cap"),
        ("gguf", PRESETS["tiny-sinks"], "sinks"),
        ("gguf", DECODERS["smollm3"].replace(unrotated_layers=[1]), "unrotated_layers"),
        ("gguf", DECODERS["gemma3"].replace(window_layers=[2]), "window_layers"),
        ("gguf", DECODERS["gemma3"].replace(window_layers=None), "window_layers"),
        ("gguf", DECODERS["gemma3"].replace(window_rope=None), "rope_scaling"),
        ("gguf", DECODERS["qwen3moe"].replace(experts=Experts(4, 2, 8, normalize=False)), "normal"),
    ],
)
def test_what_the_target_cannot_express_is_refused_by_name(to, config, field, tmp_path):
    with pytest.raises(UserError, match=field):
        export(bundle_of(config), to, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("to", ["hf", "gguf"])
def test_nothing_is_overwritten(to, cli, tmp_path):
    save_folder(bundle_of(LLAMA), tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for out in (tmp_path, tmp_path / "config.json"):
        result = cli("export", tmp_path, "--to", to, "--out", out)
        assert result.status == 2 and "already exists" in result.err
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_q8_0_has_the_bytes_that_the_gguf_library_makes(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("glassformer.store.export_gguf._BLOCKS_AT_ONCE", 5)
    bundle = bundle_of(LLAMA)
    matrix = bundle.model.to(dtype).decoder.blocks[0].ffn.up.weight.detach()
    matrix[:2] = 0
    matrix[1, :6] = torch.tensor([127, 0.5, -0.5, 2.5, -1.5, 0.5 - 2**-25])  # ties, and nearly one
    export(bundle, "gguf", tmp_path / "m.gguf", "q8_0")
    tensors = {x.name: x for x in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    wanted = gguf.quantize(matrix.float().numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert tensors["blk.0.ffn_up.weight"].data.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("to", ["hf", "gguf"])
def test_weights_too_large_for_f16_are_refused(to, tmp_path):
    bundle = bundle_of(LLAMA)
    bundle.model.head.weight.detach()[3, 5] = -1e5
    with pytest.raises(UserError, match="too large for f16"):
        export(bundle, to, tmp_path / "out", "f16")


def test_q8_0_keeps_f16_for_rows_that_are_no_multiple_of_its_block(tmp_path):
    export(bundle_of(LLAMA), "gguf", tmp_path / "m.gguf", "Q8_0")
    kinds = {x.name: x.tensor_type.name for x in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    wanted = {"blk.0.ffn_up": "Q8_0", "blk.0.ffn_down": "F16", "output_norm": "F32"}
    assert {name: kinds[f"{name}.weight"] for name in wanted} == wanted


@llama_cpp.needed
@pytest.mark.parametrize(
    ("family", "precision", "tolerance"),
    [
        ("llama", "f32", 1e-4),
        ("qwen2", "f32", 1e-4),
        ("qwen3", "f32", 1e-4),
        ("gpt2", "f32", 5e-3),  # llama.cpp looks GELU up in an f16 table
        ("smollm3", "f32", 1e-4),
        ("gemma3", "f32", 5e-3),  # likewise
        ("phi3", "f32", 1e-4),
        ("qwen3moe", "f32", 1e-4),
        ("llama", "f16", 5e-3),
        ("qwen3", "q8_0", 5e-2),
    ],
)
def test_llama_cpp_computes_the_same_logits(family, precision, tolerance, tmp_path):
    bundle = bundle_of(DECODERS[family])
    assert export(bundle, "gguf", tmp_path / "m.gguf", precision).family == family
    ours = bundle.model(torch.tensor([bundle.tokenizer.encode_prompt(PROMPT)]))[0, -1]
    theirs = llama_cpp.last_logits(tmp_path / "m.gguf", PROMPT)
    assert (ours - theirs).norm() < tolerance * ours.norm()


@pytest.mark.parametrize("family", ["gemma3", "phi3", "qwen3moe"])
def test_gguf_holds_each_setting_or_refuses_it_by_name(family, tmp_path):
    bundle, path = bundle_of(base := DECODERS[family]), tmp_path / "m.gguf"
    ids = torch.arange(2, 22)[None]

    def written(model):
        write_gguf(model, bundle.tokenizer, {"temperature": 0}, path, "f32")
        return path.read_bytes()

    before, logits = written(bundle.model), bundle.model(ids)
    for name in (name for name in FIELDS if not name.endswith("dropout")):
        for value in other_values(base, name):
            try:
                config = base.replace(**{name: value})
            except UserError:
                continue
            try:
                gguf_architecture(config)
            except UserError as error:
                assert "GGUF cannot express" in str(error) and " = " in str(error)
                continue
            if written(model := random_model(config)) == before:
                assert torch.equal(model(ids), logits), name


def test_gguf_ends_the_context_at_a_window_that_llama_cpp_lacks(tmp_path, caplog):
    export(bundle_of(LLAMA.replace(window=2047, context=4096)), "gguf", tmp_path / "m.gguf")
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["llama.context_length"].contents() == 2047
    assert "2,047 tokens, and not 4,096" in caplog.text


def sentence_piece_style(opening="▁", added=()):
    """BPE over characters, with "▁" for a space and bytes for the rest, as Llama 2 has."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [normalizers.Prepend(opening)] if opening else []
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(AWKWARD[:1] * 2, tokenizers.trainers.BpeTrainer(vocab_size=50))
    learned = json.loads(backend.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    ids, merges = {name: i for i, name in enumerate(names)}, list(map(tuple, learned["merges"]))
    backend.model = tokenizers.models.BPE(ids, merges, byte_fallback=True)
    backend.add_special_tokens([*names[:3], *added])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return Tokenizer(backend, 1, (2,))


def gemma_style():
    return sentence_piece_style(opening="", added=["<|end|>"])


def phi_style():
    return sentence_piece_style(added=["<|endoftext|>", AddedToken("<|end|>", rstrip=True)])


@llama_cpp.needed
@pytest.mark.parametrize(
    "make", [small_tokenizer, lambda: small_tokenizer(257), gemma_style, phi_style]
)
def test_llama_cpp_splits_awkward_text_as_we_do(make, tmp_path):
    bundle, text = bundle_of(LLAMA, make()), "<|end|>\n ".join(AWKWARD)
    export(bundle, "gguf", path := tmp_path / "phi3.gguf")  # a name that llama.cpp looks out for
    assert llama_cpp.tokenize(path, text) == bundle.tokenizer.encode_prompt(text)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, {"temp": 0.8, "top_k": 0, "top_p": 1, "min_p": 0.05}),
        ({"do_sample": False, "top_k": 5}, {"temp": 0}),
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.25},
            {"temp": 0.6, "top_k": 20, "top_p": 1, "min_p": 0, "penalty_repeat": 1.25},
        ),
    ],
)
def test_gguf_has_the_sampling_defaults(generation, expected, tmp_path):
    export(replace(bundle_of(LLAMA), generation=generation), "gguf", tmp_path / "m.gguf")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    found = {key: fields[f"general.sampling.{key}"].contents() for key in expected}
    assert found == pytest.approx(expected)


@llama_cpp.needed
def test_llama_cpp_samples_with_the_models_defaults(tmp_path):
    generation = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.25}
    export(replace(bundle_of(LLAMA), generation=generation), "gguf", tmp_path / "m.gguf")
    log = llama_cpp.log_of_sampling(tmp_path / "m.gguf")
    for setting in ("temp = 0.600", "top_k = 20", "top_p = 0.900", "min_p = 0.000"):
        assert setting in log
    assert "repeat_last_n = 256, repeat_penalty = 1.250" in log
    assert re.search(r"penalties -> temp\S* -> top-k -> top-p", log)


@llama_cpp.needed
@pytest.mark.parametrize(
    "template", [None, DEFAULT_TEMPLATE.replace("Assistant:\\n", "Assistant:\\nSo")]
)
def test_llama_cpp_renders_the_templates_that_we_write(template, tmp_path):
    bundle = bundle_of(LLAMA, for_training(replace(small_tokenizer(), chat_template=template)))
    export(bundle, "gguf", tmp_path / "m.gguf")
    expected = render_chat(bundle.tokenizer, [{"role": "user", "content": "Hello"}])
    written = llama_cpp.complete(tmp_path / "m.gguf", "Hello", 1, chat=True)
    assert written.startswith(expected) and "So" not in written
