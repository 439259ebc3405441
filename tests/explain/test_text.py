"""What the model is given to read, with and without a tokenizer of its own."""

import re

import numpy as np
import pytest
import torch
from strategies import random_model

from glassformer.api.explain import explain
from glassformer.api.translate import translate
from glassformer.config.presets import PRESETS
from glassformer.explanation.story.sentences import wording
from glassformer.explanation.vocabulary import name_of_model
from glassformer.language import LANGUAGES
from glassformer.model import Transformer
from glassformer.store.bundle import Bundle
from glassformer.store.folder import save_folder
from glassformer.text.bpe import train_tokenizer


def notes(trace):
    return " ".join(trace.to_dict()["notes"])


def test_a_translator_is_shown_its_own_translation_and_what_it_attended_to(reverser):
    trace = explain(reverser, "hcaf")
    assert trace.example.target == "fach" == translate(reverser, ["hcaf"], beam=1).texts[0]
    assert "own greedy translation" in notes(trace)
    assert trace.example.labels.ids == trace["head"][0].argmax(axis=-1).tolist()
    assert trace.alignment()[:4].argmax(axis=1).tolist() == [3, 2, 1, 0]


def test_the_command_lists_the_source_of_each_output_and_leaves_the_folder(reverser, cli, tmp_path):
    save_folder(reverser, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    rows = [line.split() for line in cli("explain", tmp_path, "--text", "hcaf").out.splitlines()]
    assert rows[0][-2:] == ["·", tmp_path.name]
    attended = [(row[2], row[5]) for row in rows if row[1:4:2] == ["→", "←"]]
    assert attended[:4] == [(letter, letter) for letter in "fach"]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert "Leave out --set" in cli("explain", tmp_path, "--set", "n_layers=2").err


def test_a_model_is_named_without_its_place_on_the_disk(tmp_path):
    cached = tmp_path / "models--org--name" / "snapshots" / "abc"
    cached.mkdir(parents=True)
    (tmp_path / "config.json").touch()
    given = [tmp_path / "config.json", cached, f"{cached} + {tmp_path}", "org/other"]
    names = [tmp_path.name, "org/name", f"org/name + {tmp_path.name}", "org/other"]
    assert [name_of_model(str(name)) for name in given] == names


def test_a_given_target_is_shifted_behind_the_start_token(reverser):
    example, tokenizer = explain(reverser, "abcd", "ba", chapters=()).example, reverser.tokenizer
    assert example.inputs.ids == [tokenizer.start_id, *tokenizer.encode("ba")]
    assert example.labels.ids == [*tokenizer.encode("ba"), tokenizer.end_id]


def test_a_source_that_is_cut_keeps_its_end_token(reverser):
    trace = explain(reverser, "abcd" * 10, "dcba" * 10)
    assert trace.example.source.ids[15:] == [reverser.tokenizer.end_id]
    assert notes(trace).count("first 16 of 41 tokens") == 2


def test_a_decoder_is_scored_on_its_target_alone():
    trace = explain("tiny-gpt", "a b c", "d a")
    assert trace.example.inputs.names == list("abcda")
    assert list(trace.label_losses()) == [2, 3]
    assert trace.example.labels.names[2:4] == ["d", "a"]


@pytest.mark.parametrize("learned", LANGUAGES)
def test_the_sample_text_is_in_the_language_that_the_model_knows(learned):
    sample = wording(learned)["samples"]["text"]
    tokenizer = train_tokenizer([sample] * 2, 300)
    bundle = Bundle(Transformer(PRESETS["tiny-gpt"].replace(n_layers=1)), tokenizer)
    assert {explain(bundle, lang=language, chapters=()).example.text for language in LANGUAGES} == {
        sample
    }


def test_the_vocabulary_is_made_from_the_text():
    trace = explain("tiny-llama", "the cat, the 小猫GPT")
    assert trace.example.inputs.names == ["the", "cat", ",", "the", "小", "猫", "GPT"]
    assert trace.example.inputs.ids == [3, 4, 5, 3, 6, 7, 8]
    assert "weights are random" in notes(trace)
    assert "vocabulary was made from the text" in notes(trace)


@pytest.mark.parametrize(
    ("model", "changes", "kept"),
    [("tiny-gpt", {"context": 500}, 128), ("tiny-gpt", {"context": 9}, 9), ("walkthrough", {}, 47)],
)
def test_long_text_is_cut_with_a_label(model, changes, kept):
    trace = explain(model, " ".join(f"w{n}" for n in range(3000)), changes=changes)
    assert trace.steps[0].shape == (1, kept)
    assert f"first {kept} of 3,000 tokens" in notes(trace)
    assert trace.check.passed


def test_tokens_that_share_a_character_are_named_for_it():
    config = PRESETS["tiny-gpt"].replace(vocab_size=257)
    trace = explain(Bundle(random_model(config), train_tokenizer(["a"], 257)), "a猫 \n")
    assert trace.example.inputs.names == ["a", "猫₁", "猫₂", "猫₃", "␣", "\\n"]
    # Alone, as a guess is, each has the name that the tokenizing chapter gives it.
    assert {name for name in trace.token_names.values() if re.fullmatch("<[89A-F].>", name)}
    assert not any(re.fullmatch(r"#\d+", name) for name in trace.token_names.values())


def test_the_seed_picks_the_weights():
    first, again, other = (explain(seed=seed, chapters=())["head"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models(name):
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
    except OSError as error:
        pytest.skip(f"needs {name}: {error}")
    text = "The Eiffel Tower is in the city of"
    with torch.no_grad():
        expected = reference(**tokenizer(text, return_tensors="pt"), output_attentions=True)
    del reference

    trace = explain(name, text, device="cpu")
    assert trace.check.passed
    np.testing.assert_allclose(trace["head"], expected.logits, atol=1e-3)
    attention = torch.cat(expected.attentions)
    np.testing.assert_allclose(trace.attention("decoder_weights"), attention, atol=1e-4)
    assert trace.token_names[trace.guesses.ids[-1, 0]] == "·Paris"
    assert len(trace.html().encode()) < 10e6
