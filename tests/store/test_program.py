"""`export --to python`, against the model that it was written from."""

import ast
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from safetensors.torch import load_file
from strategies import configs, random_inputs, random_model

from glassformer import UserError, export
from glassformer.config.presets import PRESETS
from glassformer.language import read_wording
from glassformer.model.lora import add_lora
from glassformer.program import listing
from glassformer.program.definitions import _by_layer
from glassformer.program.listing import write_program
from glassformer.program.script import Vocabulary
from glassformer.store.bundle import Bundle
from glassformer.text.bpe import train_tokenizer
from glassformer.text.sentence_pieces import SentencePieces, Splitter

ALLOWED = {"torch", "safetensors", "tokenizers", *sys.stdlib_module_names}
TOKENIZER = train_tokenizer(["the cat sat on the mat"] * 2, 270, end_sources=True)
UNLIKE_LAYERS = PRESETS["tiny-linear"].replace(
    n_layers=5,
    n_encoder_layers=1,
    d_model=16,
    rotary_share=1,
    scale_by_layer=True,
    window=4,
    window_layers=[2],
    window_rope={"theta": 20},
    unrotated_layers=[3],
    rope_scaling={"kind": "yarn", "factor": 4, "original_context": 8, "attention_factor": 1.2}
    | {"low_freq_factor": 1, "high_freq_factor": 2},
    experts={"count": 4, "active": 2, "d_ff": 6, "shared": 1, "dense_layers": [0]},
    **{"linear_attention.softmax_layers": [1, 2, 3]},
)


def small(preset, **changes):
    vocabulary = {"vocab_size": TOKENIZER.vocab_size, "source_vocab_size": None}
    return random_model(PRESETS[preset].replace(**vocabulary, context=20, **changes))


def loaded(folder):
    tree = ast.parse((folder / "model.py").read_text("utf-8"))
    imports = (x for x in ast.walk(tree) if isinstance(x, ast.Import | ast.ImportFrom))
    assert {getattr(x, "module", x.names[0].name).split(".")[0] for x in imports} <= ALLOWED
    return runpy.run_path(f"{folder}/model.py")["load"]()


def assert_same_logits(program, model):
    ids, source = random_inputs(model.config, length=15)  # beyond RoPE's original contexts
    given = {"source": source} if model.config.has_encoder else {}
    torch.testing.assert_close(program(ids, **given), model(ids, **given), atol=2e-4, rtol=2e-4)


def run_script(folder, monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", ["model.py", *words])
    runpy.run_path(f"{folder}/model.py", run_name="__main__")
    shapes, text, outcome = re.fullmatch(
        r"(?s)(.*?)\n\n(.*)\n\n(.*)\n", capsys.readouterr().out
    ).groups()
    before, after = map(float, re.findall(r"\d+\.\d+", outcome))
    assert after < before
    return shapes, text


@settings(max_examples=15)
@given(configs(encoder_only=True))
@example(UNLIKE_LAYERS)
def test_any_config_gives_the_models_logits(config):
    """Without the files, which take most of the time."""
    model, program = random_model(config), write_program(config, Vocabulary(), "en")
    scope = {"__name__": "model"}
    exec(program.text, scope)
    written, stored = scope["Transformer"](), model.state_dict()
    written.load_state_dict({own: stored[x] for own, x in program.tensors.items()}, strict=False)
    assert_same_logits(written, model)
    sizes = [sorted(x.numel() for x in each.parameters()) for each in (written, model)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    "preset", ["tiny-transformer", "transformer-base", "gpt2-small", "llama-3.1-8b"]
)
@pytest.mark.parametrize("lang", ["en", "zh"])
def test_the_classics_take_under_200_lines(preset, lang):
    text = write_program(PRESETS[preset], Vocabulary(TOKENIZER), lang).text
    assert len(text.splitlines()) < 200
    assert bool(re.search("[\u4e00-\u9fff]", text.partition("def load")[0])) == (lang == "zh")
    assert ("rotate" in text, "source" in text) == ("llama" in preset, "transformer" in preset)


def test_unlike_layers_share_a_class_and_a_loop():
    config = PRESETS["tiny-gemma"].replace(n_layers=12, window_layers=[0, 2, 4, 6, 8, 10])
    text = write_program(config, Vocabulary(), "en").text
    assert "window = WINDOW if layer % 2 == 0 else None" in text
    assert text.count("@ K.mT") == text.count("Block(nn.Module)") == 1


def test_a_setting_by_layer_has_each_layers_value():
    patterns = [[("7", "None")[n >> i & 1] for i in range(6)] for n in range(64)]
    patterns += [["True", "False", "None", "True"], [str(0.3 / n) for n in range(1, 7)], [*"12135"]]
    for values in patterns:
        found = [eval(_by_layer(values), {"layer": layer}) for layer in range(len(values))]
        assert [x or 0 for x in found] == pytest.approx([eval(x) or 0 for x in values])


def test_both_languages_have_the_same_remarks():
    folder = Path(listing.__file__).with_name("wording")
    en, zh = ({k: [*x] for k, x in read_wording(folder, lang).items()} for lang in ("en", "zh"))
    assert en == zh


def test_the_script_writes_what_greedy_decoding_does(tmp_path, monkeypatch, capsys):
    model = small("tiny-gpt")
    export(Bundle(model, TOKENIZER), "python", tmp_path)
    shapes, text = run_script(tmp_path, monkeypatch, capsys, "the", "cat")
    ids = TOKENIZER.encode_prompt("the cat")
    assert f"scores [1, 4, {len(ids)}, {len(ids)}]" in shapes
    while len(ids) < 20:
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
        if ids[-1] in TOKENIZER.end_ids:
            break
    assert text == TOKENIZER.decode(ids)


def test_the_script_translates_from_the_ids_that_we_would(tmp_path, monkeypatch, capsys):
    model, line = small("tiny-transformer"), " <|endoftext|> "
    export(Bundle(model, TOKENIZER, {"forced_bos_token_id": 70}), "python", tmp_path, lang="zh")
    assert_same_logits(loaded(tmp_path), model)
    shapes, text = run_script(tmp_path, monkeypatch, capsys, line)
    source, ids = torch.tensor(TOKENIZER.encode_sources([line.strip()])), [TOKENIZER.start_id, 70]
    assert f"source {list(source.shape)}" in shapes
    while len(ids) <= 20 and ids[-1] not in TOKENIZER.end_ids:
        ids.append(int(model(torch.tensor([ids]), source=source)[0, -1].argmax()))
    assert text == TOKENIZER.decode(ids)


def test_a_student_can_train_the_program_from_random_weights():
    scope = {"__name__": "model"}
    exec(write_program(small("tiny-llama").config, Vocabulary(), "en").text, scope)
    torch.manual_seed(0)
    model, ids = scope["Transformer"](), torch.tensor([[5, 6, 7]])
    assert all(0.01 < x.std() < 0.04 if x.ndim > 1 else (x == 1).all() for x in model.parameters())
    scope["train_step"](model, ids[0], ids)
    loss = torch.nn.functional.cross_entropy(model(ids)[0], ids[0])
    expected = torch.autograd.grad(loss, model.norm.gamma)[0]
    scope["train_step"](model, ids[0], ids)
    assert torch.cosine_similarity(model.norm.gamma.grad, expected, dim=0) > 0.999
    assert model.norm.gamma.grad.norm() <= 1.001 * expected.norm()  # clipped, and never summed


def test_a_bare_encoder_fills_a_gap_among_ids(tmp_path, monkeypatch, capsys):
    model = small("tiny-bert")
    assert "token ids" in export(model, "python", tmp_path).note
    _, text = run_script(tmp_path, monkeypatch, capsys, "5 6 7")
    assert text == str([5, int(model(torch.tensor([[5, 0, 7]]))[0, 1].argmax()), 7])


def test_an_adapter_is_merged_in(tmp_path):
    model = small("tiny-llama")
    add_lora(model, rank=2)
    for tensor in (x for x in model.parameters() if x.requires_grad):
        torch.nn.init.normal_(tensor, std=0.1)
    export(model, "python", tmp_path)
    assert_same_logits(loaded(tmp_path), model)


def test_sentence_pieces_are_handed_over_and_the_script_reads_ids(tmp_path):
    splitter = Splitter(b"a model", {"<unk>": 0})
    tokenizer = replace(TOKENIZER, sentence_pieces=SentencePieces(splitter, splitter))
    model = small("small-bart", d_model=16)
    assert "token ids" in export(Bundle(model, tokenizer), "python", tmp_path).note
    assert (tmp_path / "source.spm").read_bytes() == b"a model"
    assert "tokenizer" not in (tmp_path / "model.py").read_text("utf-8")


def test_weights_in_16_bits_are_stored_so_and_computed_in_32(tmp_path):
    model = small("tiny-moe", tie_embeddings=True).bfloat16()
    export(model, "python", tmp_path)
    assert {x.dtype for x in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    assert_same_logits(loaded(tmp_path), model.float())


@pytest.mark.parametrize(
    "task", ['"""\nimport os #', '\\" + str(print(1)) + "', "$load {x} Tk 猫\u2028"]
)
def test_a_task_from_the_models_files_stays_text(task):
    vocabulary = Vocabulary(TOKENIZER, task=task)
    tree = ast.parse(write_program(PRESETS["tiny-t5"], vocabulary, "en").text)
    sample = tree.body[-1].body[0].value.values[1]
    assert sample.value == f"{task}The little cat is asleep."


def test_an_edited_model_a_preset_and_a_used_folder_are_refused(tmp_path):
    bundle = Bundle(small("tiny-llama"), TOKENIZER)
    edited = replace(bundle, model=small("tiny-llama"))
    edited.model.decoder.blocks[1].ffn.activation = torch.nn.Tanh()
    with pytest.raises(UserError, match=r"decoder\.blocks\.1\.ffn\.activation is replaced by Tanh"):
        export(edited, "python", tmp_path)
    with pytest.raises(UserError, match="no weights"):
        export("tiny-gpt", "python", tmp_path)
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        export(bundle, "python", tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
