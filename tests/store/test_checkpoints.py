"""The ways in which real checkpoints differ from what transformers writes today."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from twins import make_twin, open_weights_alone, save_twin, their_logits

from glassformer import UserError, load
from glassformer.store.notes import _warn_once

IDS = torch.tensor([[4, 9, 200, 31]])


def saved(twin, folder, tensors):
    twin.config.save_pretrained(folder)
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    _warn_once.cache_clear()
    return folder


def assert_opens_as(twin, folder):
    source = IDS if twin.config.is_encoder_decoder else None
    logits = open_weights_alone(folder)(IDS, source=source)
    torch.testing.assert_close(logits, their_logits(twin, IDS, source), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "pattern", "spelling"),
    [
        ("bert", r"LayerNorm\.weight", "LayerNorm.gamma"),
        ("bert", r"LayerNorm\.bias", "LayerNorm.beta"),
        ("opt", r"^model\.", ""),
        ("gemma3", r"^model\.language_model", "language_model.model"),
        ("qwen3_5_text", r"^model\.", "model.language_model."),
    ],
)
def test_an_older_spelling_loads(model_type, pattern, spelling, tmp_path):
    tensors = (twin := make_twin(model_type)).state_dict()
    respelled = {re.sub(pattern, spelling, name): tensors[name] for name in tensors}
    assert respelled.keys() != tensors.keys()
    assert_opens_as(twin, saved(twin, tmp_path, respelled))


@pytest.mark.parametrize(
    ("model_type", "names", "note"),
    [
        ("bert", "bert.pooler.dense.weight bert.pooler.dense.bias", "the pooler: 2 tensors"),
        ("t5", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight", "EncDec"),
        ("qwen3_5_text", "mtp.fc.weight model.visual.merger.norm.bias", "multi-token"),
        (
            "deepseek_v3",
            "model.layers.2.eh_proj.weight model.layers.2.enorm.weight",
            "n: 2 tensors",
        ),
    ],
)
def test_a_part_that_is_not_run_is_named_and_counted(model_type, names, note, tmp_path, caplog):
    twin = make_twin(model_type)
    tensors = twin.state_dict() | dict.fromkeys(names.split(), torch.ones(2))
    assert_opens_as(twin, saved(twin, tmp_path, tensors))
    assert note in caplog.text
    stranger = {"model.layers.3.enorm.weight": torch.ones(2)}
    with pytest.raises(UserError, match=r"no place for model\.layers\.3"):
        open_weights_alone(saved(twin, tmp_path, tensors | stranger))


def test_a_bert_with_no_masked_word_head_is_refused_for_that(tmp_path):
    twin = make_twin("bert")
    with pytest.raises(UserError, match=r"lack cls\.predictions.*an embedding model"):
        open_weights_alone(saved(twin, tmp_path, twin.bert.state_dict()))


def test_a_t5_that_transformers_5_calls_tied_keeps_the_head_that_it_has(tmp_path):
    twin = make_twin("t5", tie_word_embeddings=False)
    twin.lm_head.weight = torch.nn.Parameter(torch.randn_like(twin.lm_head.weight))
    save_twin(twin, tmp_path)
    assert json.loads((tmp_path / "config.json").read_bytes())["tie_word_embeddings"]
    assert "lm_head.weight" in load_file(tmp_path / "model.safetensors")
    assert_opens_as(twin, tmp_path)
    assert not load(tmp_path).model.config.tie_embeddings
