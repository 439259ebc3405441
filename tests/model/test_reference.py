"""The five recorded cases. tests/reference/cases.json states their conventions."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from glassformer.config.model import ModelConfig
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.presets import PRESETS
from glassformer.config.workload import Workload
from glassformer.model import Transformer
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner

FOLDER = Path(__file__).parents[1] / "reference"
CASES = json.loads((FOLDER / "cases.json").read_text(encoding="utf-8"))["cases"]
RENAMES = [
    (r"^src_embedding", "encoder.embedding.tokens"),
    (r"^(tgt_embedding|emb)\.", "decoder.embedding.tokens."),
    (r"^pos\.", "decoder.embedding.positions."),
    (r"^output_proj", "head"),
    (r"^norm_f", "decoder.norm"),
    (r"^blocks", "decoder.blocks"),
    (r"_layers", ".blocks"),
    (r"\.(masked_self_attn|self_attn|attn)\.", ".attention."),
    (r"\.cross_attn\.", ".cross."),
    (r"\.W_", "."),
    (r"\.o\.", ".out."),
    (r"\.(norm1|n1)\.", ".attention_residual.norm."),
    (r"^(decoder.*)\.norm2\.", r"\1.cross_residual.norm."),
    (r"\.(norm2|norm3|n2)\.", ".ffn_residual.norm."),
    (r"\.(ffn\.linear1|mlp\.w3)\.", ".ffn.up."),
    (r"\.(ffn\.linear2|mlp\.w2)\.", ".ffn.down."),
    (r"gamma$", "weight"),
    (r"beta$", "bias"),
]


def config_of(case):
    given = case["config"]
    if case["family"] == "encoder_decoder":
        return PRESETS["tiny-transformer"].replace(
            vocab_size=given["tgt_vocab_size"],
            source_vocab_size=given["src_vocab_size"],
            d_model=given["d_model"],
            d_ff=given["d_ff"],
        )
    return ModelConfig(
        **{key: given[key] for key in ("d_model", "n_layers", "n_heads", "n_kv_heads", "d_ff")},
        vocab_size=given["vocab"],
        context=given["max_ctx"],
        activation=given["mlp"],
        norm=given["norm"],
        norm_eps=1e-5 if given["norm"] == "layernorm" else torch.finfo().eps,
        bias="all" if given["bias"] else "none",
        tie_embeddings=given["tied"],
        positions="learned" if given["learned_pos"] else "none",
    )


def our_name(name, config):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name.replace("mlp.w1", "ffn.gate" if config.activation == "swiglu" else "ffn.up")


@pytest.mark.parametrize("attention", ["fused", "explicit"])
@pytest.mark.parametrize("name", CASES)
def test_logits_loss_and_adam_step_match_the_record(name, attention):
    case, config = CASES[name], config_of(CASES[name])
    recorded = load_file(FOLDER / case["file"])
    model = Transformer(config, attention)
    weights = {
        our_name(key.removeprefix("weights."), config): tensor
        for key, tensor in recorded.items()
        if key.startswith("weights.")
    }
    assert weights.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(weights, strict=False)
    assert sum(parameter.numel() for parameter in model.parameters()) == case["parameter_count"]

    def check(value, key):
        torch.testing.assert_close(value, recorded[f"expected.{key}"], atol=5e-5, rtol=0)

    ids = recorded.get("inputs.ids", recorded.get("inputs.tgt_ids"))
    batch = Batch(ids, recorded["inputs.targets"], recorded.get("inputs.src_ids"))
    check(model(ids, source=batch.source), "logits")
    if config.has_encoder:
        check(model.encode(batch.source), "encoder_output")
        check(model.decode(ids, model.encode(batch.source)), "decoder_output")
    learner = Learner(model, Workload(attention=attention), OptimizerConfig(rate=1e-3))
    check(learner.step([batch]), "loss")
    check(learner.loss(batch) / batch.n_scored, "loss_after_one_adam_step")
