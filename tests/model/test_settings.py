"""Every field of `ModelConfig` is either run, and then varied by the tests, or refused by name."""

import json
from collections import defaultdict
from dataclasses import fields, replace
from typing import Literal, get_args, get_origin

import pytest
from hypothesis import given, settings
from strategies import configs

from glassformer import ModelConfig, Transformer, UserError, cost
from glassformer.config.fields import kind_of
from glassformer.config.mechanisms import (
    Experts,
    GateClamp,
    Latent,
    LinearAttention,
    RelativeBias,
    RopeScaling,
    WindowRope,
)
from glassformer.config.model import UNBUILT
from glassformer.config.presets import PRESETS
from glassformer.edits.departures import departures
from glassformer.families.registry import RUNNABLE, find_family, read_family

BASE = PRESETS["tiny-llama"].replace(n_encoder_layers=1)
FIELDS = [field.name for field in fields(ModelConfig)]
RECORDS = {
    "experts": Experts(4, 2, 8),
    "latent": Latent(None, 8, 4, 8),
    "relative_bias": RelativeBias(8, 16),
    "gate_clamp": GateClamp(7.0, 1.7),
    "window_rope": WindowRope(50.0),
    "rope_scaling": RopeScaling(8.0, 1.0, 4.0, 16),
    "window_layers": (0,),
    "unrotated_layers": (0,),
    "linear_attention": LinearAttention(1, 2, 4, 4),
}


def choices_of(name):
    kind = kind_of(ModelConfig, name)
    return get_args(kind) if get_origin(kind) is Literal else ()


def other_values(config, name):
    """Made from the field's type, so that a new field needs no line here."""
    value, kind = getattr(config, name), kind_of(ModelConfig, name)
    if name in RECORDS:
        return [RECORDS[name]]
    if kind is bool:
        return [not value]
    if choices_of(name):
        return [choice for choice in choices_of(name) if choice != value]
    return [2 * (value or 1)] if get_args(kind)[0] is int else [(value or 1) / 2]


def test_the_random_configs_vary_every_setting_that_the_blocks_run():
    seen = defaultdict(set)

    @settings(max_examples=300, derandomize=True, database=None)
    @given(configs(dropout=True, encoder_only=True))
    def collect(config):
        for name in FIELDS:
            seen[name].add(getattr(config, name))

    collect()
    built = [name for name in FIELDS if name not in UNBUILT]
    assert not [name for name in built if len(seen[name]) < 2]
    seen["rope_scaling.kind"] = {scaling.kind for scaling in seen["rope_scaling"] if scaling}
    for name in *built, "rope_scaling.kind":
        assert set(choices_of(name)) <= seen[name]


@pytest.mark.parametrize("name", UNBUILT)
def test_what_the_blocks_do_not_run_is_kept_and_refused_by_name(name):
    config = PRESETS["tiny-transformer"].replace(**{name: 0.25})
    assert config.unbuilt() == (name,) and not config.without_unbuilt().unbuilt()
    assert ModelConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    with pytest.raises(UserError, match=name):
        Transformer(config)


@pytest.mark.parametrize("command", ["explain", "train"])
def test_a_command_names_an_unbuilt_setting(command, cli, tmp_path):
    (tmp_path / "book.txt").write_text(
        "A cat sat on a mat, and a dog on a log.\n" * 200, encoding="utf-8"
    )
    training = [tmp_path / "book.txt", "--out", tmp_path / "out", "--model"]
    model = "tiny-llama", "--set", "layer_dropout=0.1"
    result = cli(command, *training * (command == "train"), *model)
    assert result.status == 2 and "layer_dropout" in result.err


def test_a_setting_that_changes_no_cost_is_costed_on_either_stack():
    plain = PRESETS["tiny-llama"]
    scaled = plain.replace(rope_scaling=RopeScaling(2.0, 1.0, 32.0, 16, "yarn"))
    for stack in "glassformer", "transformers":
        assert cost(scaled, stack=stack).figures == cost(plain, stack=stack).figures


@pytest.mark.parametrize("model_type", RUNNABLE)
def test_a_family_writes_each_field_or_says_that_it_cannot(model_type):
    family = find_family(model_type)
    base = read_family({"model_type": model_type}).config
    base = base.replace(window=4) if model_type in ("qwen2", "qwen3") else base
    assert not family.misfits(base)
    of_rope = "rope_theta rope_scaling rotary_share rope_interleaved unrotated_layers"
    idle = dict.fromkeys(of_rope.split(), base.positions != "rotary") | {
        "window_layers": not base.window,
        "window_rope": not base.window,
        "position_offset": base.positions != "learned",
        "qk_norm_over": not base.qk_norm,
        "final_norm": base.norm_placement == "post",
        "d_ff": all(map(base.has_experts, range(base.n_layers))),
        "context": model_type == "t5",  # which has no limit
    }
    for name in FIELDS:
        if name.endswith("dropout") or idle.get(name):
            continue
        for value in other_values(base, name):
            try:
                config = base.replace(**{name: value})
            except UserError:
                continue
            assert family.misfits(config) or family.write(config) != family.write(base), name


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rotary_share": 0.2}, "cannot turn 3 of a head's 16"),
        ({"rotary_share": 1.5}, "rotary_share must be at most 1"),
        ({"score_cap": 0}, "score_cap must be at least"),
        ({"encoder_heads": 2}, "needs an encoder"),
        ({"experts": {"count": 2, "active": 3, "d_ff": 8}}, "3 of 2 experts"),
        ({"rope_scaling": {"factor": 2}}, "llama3 needs low_freq_factor"),
        ({"rope_scaling": {"factor": 2, "kind": "linear", "attention_factor": 2}}, "takes no"),
    ],
)
def test_a_setting_that_means_nothing_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        PRESETS["tiny-llama"].replace(**changes)


def test_one_key_of_a_record_is_changed_alone():
    before = PRESETS["tiny-moe"]
    assert before.replace(**{"Experts.Active": "1"}).experts == replace(before.experts, active=1)
    begun = before.replace(**{"rope_scaling.kind": "linear", "rope_scaling.factor": 4})
    assert (begun.rope_scaling.kind, begun.rope_scaling.factor) == ("linear", 4)
    with pytest.raises(UserError, match=r"--set experts\.count=… --set experts\.active=…"):
        before.replace(experts=8)


def test_fewer_layers_leave_the_lists_that_name_them():
    assert PRESETS["tiny-linear"].replace(n_layers=1).linear_attention.softmax_layers == ()


def test_a_stock_model_with_a_late_dense_layer_has_no_departures():
    assert not departures(Transformer(PRESETS["tiny-moe"].replace(**{"experts.dense_layers": [1]})))
