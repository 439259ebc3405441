"""A node's code is text that gets run, so nothing but numbers may enter it from a config."""

import ast
from dataclasses import fields, is_dataclass

import pytest
from hypothesis import given, settings
from strategies import configs

from glassformer.config.model import ModelConfig
from glassformer.config.presets import PRESETS
from glassformer.errors import UserError
from glassformer.graph.code import variable
from glassformer.graph.wiring import forward_pass

TEXT = "1) or print('ran') or (1"


class Disguised(float):
    def __repr__(self):
        return TEXT


def paths(record, prefix=""):
    for field in fields(record):
        yield prefix + field.name
        if is_dataclass(value := getattr(record, field.name)):
            yield from paths(value, f"{prefix}{field.name}.")


def test_every_setting_refuses_text():
    scaling = {"kind": "longrope", "factor": 2, "original_context": 8}
    scaling |= {"short_factors": [1], "long_factors": [2]}
    config = ModelConfig(9, 4, 1, 2, 4, 16).replace(
        rope_scaling=scaling,
        window_rope={"theta": 9, "scaling": scaling},
        experts={"count": 2, "active": 1, "d_ff": 2},
        linear_attention={"key_heads": 1, "value_heads": 1, "d_key": 2, "d_value": 2},
        gate_clamp={"limit": 1, "sharpness": 1},
    )
    other = ModelConfig(9, 8, 1, 2, 4, 16).replace(
        latent={"query_rank": 2, "rank": 2, "d_rotary": 2, "d_value": 2},
        relative_bias={"buckets": 4, "max_distance": 8},
    )
    for each in config, other:
        for path in paths(each):
            for value in TEXT, [TEXT], Disguised(2):
                with pytest.raises(UserError):
                    each.replace(**{path: value})


@pytest.mark.parametrize("value", [TEXT, (1.0, TEXT), Disguised(2)])
def test_text_that_got_past_the_config_still_stays_out(value):
    config = ModelConfig(9, 4, 1, 2, 4, 16)
    object.__setattr__(config, "rope_theta", value)
    (rotate, _) = (node for node in forward_pass(config) if node.operation == "rotate")
    with pytest.raises(TypeError, match="Only numbers"):
        _ = rotate.code


@settings(max_examples=25)
@given(configs(encoder_only=True))
def test_code_is_ascii_with_no_strings_and_sets_its_symbol(config):
    for node in (node for node in forward_pass(config) if node.operation != "ids"):
        parts = list(ast.walk(ast.parse(node.code)))
        assert node.code.isascii()
        assert not any(isinstance(getattr(part, "value", 0), str | bytes) for part in parts)
        names = {part.id for part in parts if isinstance(part, ast.Name)}
        assert names >= {variable(symbol) for symbol in (node.symbol, *node.reads)}


def test_the_code_has_the_models_own_numbers_and_each_matrix_its_own_symbol():
    nodes = {node.name: node for node in forward_pass(PRESETS["gpt2-small"])}
    q, k, scores = (nodes[f"decoder.blocks.0.attention.{x}"] for x in ("q", "k", "core.scores"))
    assert (q.formula, k.formula) == ("Q = X W_Qᵀ + b_Q", "K = X W_Kᵀ + b_K")
    assert (q.code, scores.code) == ("Q = X @ W_Q.T + b_Q", "R = Q @ K.mT / math.sqrt(64)")
