"""A line reaches the model in pieces like those that it was trained on."""

import json
from dataclasses import replace
from itertools import product
from statistics import fmean

import pytest
from strategies import random_model

import glassformer
from glassformer.decode import translate as translating
from glassformer.errors import UserError
from glassformer.families.registry import RUNNABLE
from glassformer.store.bundle import Bundle
from glassformer.store.export_hf import write_hugging_face
from glassformer.store.folder import save_folder
from glassformer.store.load import load
from glassformer.store.locate import locate
from glassformer.store.targets import fitting_family
from glassformer.text.source_lengths import SourceLengths

SENTENCES = ["A cat sat.", "Once a mat!", "A time?"]
LINE = " ".join(SENTENCES)
SMALL = {"d_model": 16, "n_heads": 2, "d_ff": 16, "n_layers": 1, "context": 128}


@pytest.fixture
def given_to(monkeypatch):
    """The texts that the search is given when a line is translated."""
    seen, run = [], translating.Translator._search

    def spy(self, sources):
        seen.extend(map(self.tokenizer.decode, sources))
        return run(self, sources)

    def read(model, line=LINE, **settings):
        seen.clear()
        settings = {"max_tokens": 1, "note": print} | settings
        assert len(glassformer.translate(model, [line], **settings)) == 1
        return list(seen)

    monkeypatch.setattr(translating.Translator, "_search", spy)
    return read


def trained_on(bundle, *lengths):
    tokenizer = replace(bundle.tokenizer, source_lengths=SourceLengths(*lengths))
    return replace(bundle, tokenizer=tokenizer)


def train(folder, n_source, n_target, **settings):
    sentences = [f"A cat sat on the small mat {n}." for n in range(30)]
    rows = (f"{' '.join([s] * n_source)}\t{' '.join([s.upper()] * n_target)}\n" for s in sentences)
    (pairs := folder.with_suffix(".tsv")).write_text("".join(rows), encoding="utf-8")
    return glassformer.train(pairs=pairs, out=folder, steps=1, progress=False, **settings).folder


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    config = locate("small-bart").config().replace(**SMALL | {"n_encoder_layers": 1})
    (path := tmp_path_factory.mktemp("shape") / "shape.json").write_text(
        json.dumps(config.to_dict()), encoding="utf-8"
    )
    return path


def test_training_fine_tuning_and_export_keep_track_of_the_sources(shape, tmp_path, given_to):
    sentences = train(tmp_path / "sentences", 1, 1, model=shape)
    assert given_to(sentences) == SENTENCES
    assert given_to(sentences, split="line") == [LINE]

    paragraphs = train(tmp_path / "paragraphs", 3, 3, base=sentences)
    assert given_to(paragraphs) == [LINE]
    assert given_to(paragraphs, f"{LINE} {LINE}") == [LINE, LINE]
    assert given_to(paragraphs, split="sentence") == SENTENCES

    for folder in (sentences, paragraphs):
        exported = glassformer.export(folder, "hf", f"{folder}-hf").path
        assert load(exported).tokenizer.source_lengths == load(folder).tokenizer.source_lengths


def test_a_model_of_summaries_reads_a_line_longer_than_it_has_seen(shape, tmp_path, given_to):
    summaries = train(tmp_path / "summaries", 2, 1, model=shape)
    assert given_to(summaries, f"{LINE} {LINE}") == [f"{LINE} {LINE}"]


def test_a_decoder_fine_tuned_on_sentences_is_given_sentences(talker, tmp_path, given_to):
    model = random_model(talker.model.config.replace(head_bias="none"))
    save_folder(Bundle(model, talker.tokenizer), tmp_path / "base")
    prompts = given_to(train(tmp_path / "tuned", 1, 1, base=tmp_path / "base"))
    assert [[s for s in SENTENCES if s in prompt] for prompt in prompts] == [[s] for s in SENTENCES]


def test_a_folder_that_does_not_say_holds_a_translator_of_sentences(translator, tmp_path, given_to):
    save_folder(translator, tmp_path)
    assert given_to(tmp_path) == [LINE]
    settings = json.loads((config := tmp_path / "config.json").read_text(encoding="utf-8"))
    del settings["source_lengths"]
    config.write_text(json.dumps(settings), encoding="utf-8")
    assert given_to(tmp_path) == SENTENCES
    config.write_text(json.dumps(settings | {"generation": {"min_length": 9}}), encoding="utf-8")
    assert given_to(tmp_path) == [LINE]
    config.write_text(json.dumps(settings | {"source_lengths": {"sentences": 0}}), encoding="utf-8")
    with pytest.raises(UserError, match="sentences must be at least 1"):
        load(tmp_path)


@pytest.mark.parametrize(("family", "expected"), [("marian", SENTENCES), ("bart", [LINE])])
def test_marian_goes_by_the_sentence_and_bart_by_the_line(
    family, expected, translator, tmp_path, given_to
):
    sizes = {"vocab_size": translator.tokenizer.vocab_size, "d_model": 16, "encoder_layers": 1}
    sizes |= {"decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    (path := tmp_path / "shape.json").write_text(
        json.dumps({"model_type": family} | sizes), encoding="utf-8"
    )
    model = random_model(locate(path).config())
    written_as = fitting_family(model.config, (family, *RUNNABLE), "transformers")
    write_hugging_face(model, translator.tokenizer, {}, written_as, tmp_path)
    assert given_to(tmp_path) == expected


def test_a_sentence_longer_than_any_in_training_is_cut_and_says_so(translator, given_to):
    clause, notes = "a small cat sat on the mat", []
    bundle = trained_on(translator, 1, len(translator.tokenizer.encode_sources([clause + ","])[0]))
    assert given_to(bundle, f"{clause}, {clause}", note=notes.append) == [clause + ",", clause]
    assert "was trained on up to" in notes[0]
    assert given_to(bundle, f"{clause} cat cat") == [f"{clause} cat cat"]
    assert given_to(bundle, f"{clause} {clause}") == [clause, clause]


def test_the_n_best_of_a_line_are_the_best_joins_of_its_sentences(translator):
    settings = {"n_best": 4, "max_tokens": 5, "note": print}
    parts = glassformer.translate(translator, SENTENCES, **settings).candidates
    (found,) = glassformer.translate(trained_on(translator), [LINE], **settings).candidates
    joins = sorted(product(*parts), key=lambda join: -sum(part.score for part in join))[:4]
    assert [x.score for x in found] == pytest.approx([fmean(x.score for x in j) for j in joins])
    assert [x.text.replace(" ", "") for x in found] == [
        "".join(x.text for x in join).replace(" ", "") for join in joins
    ]


def test_translate_and_eval_take_the_flag(cli, translator, tmp_path):
    save_folder(trained_on(translator), model := tmp_path / "model")
    (source := tmp_path / "source").write_text(LINE + "\n", encoding="utf-8")
    by_sentence = cli("translate", model, source).out
    assert by_sentence.count("\n") == 1
    assert cli("translate", model, source, "--split", "line").out != by_sentence
    assert "sentence, line" in cli("translate", model, source, "--split", "word").err
    (target := tmp_path / "target").write_text(by_sentence, encoding="utf-8")
    score = ["eval", model, "--source", source, "--target", target, "--encoding", "utf-8", "--json"]
    assert json.loads(cli(*score).out)["exact"] == 100
    assert json.loads(cli(*score, "--split", "line").out)["exact"] == 0
