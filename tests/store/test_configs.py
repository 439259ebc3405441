import json
import subprocess
import sys

import pytest
from damage import mutate
from hypothesis import given, settings
from hypothesis import strategies as st

from glassformer import UserError
from glassformer.config.presets import PRESETS
from glassformer.families.registry import MULTIMODAL, RUNNABLE, find_family, read_family
from glassformer.store.locate import locate

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4}


def saved(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "config.json"
    path.write_text(text if isinstance(text, str) else json.dumps(text), encoding=encoding)
    return path


def test_real_configs_pass_in_silence_and_survive_a_round_trip(shared):
    values = [json.loads(path.read_bytes()) for path in shared.glob("*configs/*.json")]
    known = [x for x in values if x["model_type"] in RUNNABLE + MULTIMODAL]
    assert len(known) > 25
    for config in known:
        if quantized := config.get("quantization_config"):
            with pytest.raises(UserError, match=quantized["quant_method"]):
                read_family(config)
        reading = read_family(config | {"quantization_config": None})
        assert set(reading.ignored) <= {"use_qk_norm"}  # which transformers does not read
        assert not reading.family.misfits(reading.runnable())


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [("llama-3.2-1b", "rope_scaling.factor", 32), ("qwen3-30b-a3b", "experts.count", 128)],
)
def test_both_spellings_give_one_config(shared, name, field, value):
    old, new = (locate(shared / f"configs/{name}{x}.json").config() for x in ("", "-resaved-v5"))
    assert old == new and new.value_of(field) == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_reads_the_same(encoding, tmp_path):
    text = json.dumps(LLAMA, indent=2).replace("\n", "\r\n")
    assert locate(saved(tmp_path, text, encoding)).config() == read_family(LLAMA).config


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**12}, "n_layers"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "layer_types"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(changes, name):
    with pytest.raises(UserError, match=name):
        read_family(LLAMA | changes)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"use_qk_norm": True, "auto_map": {"AutoModel": "a.B"}}, "use_qk_norm.*auto_map"),
    ],
)
def test_what_only_running_would_get_wrong_can_still_be_costed(changes, name):
    reading = read_family(LLAMA | changes)
    assert reading.config.d_model == 64
    with pytest.raises(UserError, match=name):
        reading.runnable()


def test_an_unknown_key_that_is_no_mechanism_is_noted(tmp_path, caplog):
    locate(saved(tmp_path, LLAMA | {"trained_by": "us", "use_alibi": False})).config()
    assert "trained_by" in caplog.text and "alibi" not in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 200_000, "nested"),
        ('{"a":' * 100 + "1" + "}" * 100, "nested"),
        ("[1]", "JSON object"),
        ("", "not valid JSON"),
        ('{"d_model": ' + "9" * 9000 + "}", "not valid JSON"),
        ('{"format_version": 3}', "format 3.*Upgrade"),
        ('{"architectures": ["X"]}', "model_type"),
    ],
    ids=range(7),
)
def test_absurd_files_are_refused(text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        locate(saved(tmp_path, text)).config()


def test_a_path_comes_before_a_preset(tmp_path, monkeypatch):
    assert locate("Tiny-GPT").config() == PRESETS["tiny-gpt"]
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, LLAMA).rename("tiny-gpt")
    assert locate("tiny-gpt").is_hugging_face and not locate("tiny-gpt").has_weights


def test_reading_a_config_imports_nothing_heavy(tmp_path):
    code = (
        "import sys; from glassformer.store.locate import locate; locate(sys.argv[1]).config(); "
        "assert not {'torch', 'numpy', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, saved(tmp_path, LLAMA)], check=True)


@settings(max_examples=200)
@given(data=st.data(), model_type=st.sampled_from(RUNNABLE))
def test_a_fuzzed_config_is_read_or_refused_clearly(data, model_type):
    values = find_family(model_type).write(PRESETS["llama-3.1-8b"].replace(n_encoder_layers=1))
    try:
        read_family(mutate(data, values)).runnable()
    except UserError as error:
        assert len(str(error)) < 600


@pytest.mark.parametrize(
    ("values", "rates"),
    [
        ({"model_type": "gpt2", "embd_pdrop": 0.3}, {"embedding_dropout": 0.3}),
        (
            {"model_type": "bart", "activation_dropout": 0.2, "decoder_layerdrop": 0.1},
            {"activation_dropout": 0.2, "layer_dropout": 0.1},
        ),
    ],
)
def test_a_dropout_that_we_do_not_apply_is_read_and_refuses_nothing(values, rates):
    reading = read_family(values)
    assert reading.config == reading.runnable().replace(**rates)
    assert not reading.runnable().unbuilt()
