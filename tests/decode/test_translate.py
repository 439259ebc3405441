import gzip
import json
import os
import sys
import threading
from dataclasses import replace
from itertools import count, islice

import pytest
from strategies import random_model

from glassformer.api.chat import chat
from glassformer.api.generate import generate
from glassformer.api.translate import translate
from glassformer.cli import decoding
from glassformer.config.fields import MAX_SIZE
from glassformer.config.presets import PRESETS
from glassformer.decode import translate as translating
from glassformer.decode.translate import Choices, Translator
from glassformer.errors import UserError
from glassformer.store.folder import save_folder
from glassformer.text.chat import for_chat
from glassformer.text.sentences import join_parts

LINES = [
    "a small cat",
    "Once upon a time, a cat sat on the mat.",
    "从前",
    "mat",
    "7 🦜",
    "on a mat",
]


def translate_lines(bundle, lines, note=len, **options):
    return translate(bundle, lines, note=note, **options).texts


def test_a_beam_of_one_is_greedy(translator):
    greedy = generate(translator, LINES, temperature=0, max_tokens=32)
    assert {each.ending for each in greedy} == {"end", "length"}
    expected = [" ".join(each.text.splitlines()).strip() for each in greedy]
    assert translate_lines(translator, LINES, beam=1) == expected


def test_a_translation_does_not_depend_on_its_batch(translator):
    alone = [translate_lines(translator, [line])[0] for line in LINES]
    assert len(set(alone)) > 3
    assert translate_lines(translator, LINES) == alone
    assert translate_lines(translator, LINES[::-1], batch=4) == alone[::-1]


def test_a_prefix_goes_before_each_sentence_and_no_blank_line(translator):
    parts = translate_lines(translator, ["mat: A cat.", "mat: On a mat."])
    for prefix in "mat:", "mat: ":
        found = translate(
            translator, ["A cat. On a mat.", ""], prefix=prefix, split="sentence", note=print
        )
        assert found.texts == [join_parts(parts), ""]
    assert parts != translate_lines(translator, ["A cat.", "On a mat."])


def test_a_context_without_an_end_takes_a_long_line_whole(translator):
    config = PRESETS["tiny-t5"].replace(vocab_size=300, context=MAX_SIZE, d_model=16, d_ff=16)
    bundle, line = replace(translator, model=random_model(config)), "A cat sat. " * 150
    options = {"max_tokens": 5, "note": (notes := []).append}
    (found,) = translate(bundle, line, beam=1, **options)
    assert found == generate(bundle, line, **options).text.strip() != ""
    assert ["length limit" in note for note in notes] == [True]


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_encoder_alone_is_refused_by_name(quantize, writer, tmp_path):
    bundle = replace(writer, model=random_model(writer.model.config.replace(encoder_only=True)))
    save_folder(bundle, tmp_path)
    for function in generate, translate, chat:
        for model in bundle, tmp_path:
            with pytest.raises(UserError, match=r"an encoder alone.*explain"):
                function(model, "a cat", quantize=quantize, note=pytest.fail)


def test_n_best_lists_come_best_first(translator):
    result = translate(translator, LINES[:2], n_best=5, note=print)
    assert result.texts == translate_lines(translator, LINES[:2], beam=5)
    for candidates in result.candidates:
        scores = [candidate.score for candidate in candidates]
        assert len(scores) == 5 and scores == sorted(scores, reverse=True)
    with pytest.raises(UserError, match="Raise --beam"):
        translate(translator, LINES, n_best=5, beam=2)


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x0c"])
def test_a_line_break_that_the_model_writes_stays_on_its_line(translator, line_break):
    (token,) = translator.tokenizer.encode(line_break)
    a, b = translator.tokenizer.encode("7")[0], translator.tokenizer.encode("8")[0]
    others = [n for n in range(translator.tokenizer.vocab_size) if n != token]
    settings = {"forced_bos_token_id": a, "forced_eos_token_id": b, "suppress_tokens": others}
    bundle = replace(translator, generation=settings | {"max_new_tokens": 3})
    assert translate_lines(bundle, ["cat"]) == ["7 8"]


def test_a_long_line_is_translated_sentence_by_sentence_and_says_so(translator):
    notes, sentences = (
        [],
        ["A cat sat on mat 1234567.", "Once upon a time 1234567?", "The cat 123."],
    )
    texts = translate_lines(translator, ["", " ".join(sentences)], note=notes.append)
    assert texts == ["", join_parts(translate_lines(translator, sentences))]
    assert notes[0].startswith("Line 2 has") and notes[0].endswith("in 3 parts.")


def test_cut_translations_are_reported_and_counted(translator):
    notes, bundle = [], replace(translator, generation={"min_length": 9})
    translate(bundle, ["cat"] * 12, max_tokens=2, note=notes.append)
    assert "line 1 stopped at the length limit" in notes[0]
    assert notes[10:] == ["In all, 12 lines were stopped at the length limit."]


def test_an_endless_input_is_read_only_a_little_ahead(translator, monkeypatch):
    monkeypatch.setattr(translating, "LOOK_AHEAD", 4)
    numbers = count()
    results = Translator(translator, Choices(max_tokens=2), print).translate(map(str, numbers))
    assert len(list(islice(results, 5))) == 5
    assert next(numbers) == 8


def test_the_command_writes_one_line_for_each_line_read(cli, folders, translator, stdin, tmp_path):
    lines = ["", "a cat", "  ", "cat\u2028mat\x85\x0cmat", "0" * 99, "从前", ""]
    expected = "".join(text + "\n" for text in translate_lines(translator, lines))
    assert expected.count("\n") == 7 and expected.startswith("\n")
    stdin("".join(line + "\n" for line in lines).encode())
    assert cli("translate", folders.translator).out == expected
    (tmp_path / "in.gz").write_bytes(gzip.compress("\r\n".join([*lines, ""]).encode("utf-16")))
    assert cli("translate", folders.translator, tmp_path / "in.gz").out == expected
    record = json.loads(cli("translate", folders.translator, tmp_path / "in.gz", "--json").out)
    assert record["translations"] == translate(translator, tmp_path / "in.gz", note=print).texts


def test_a_sentence_a_table_or_a_file_name_in_the_wrong_place(cli, folders, translator, tmp_path):
    result = cli("translate", folders.translator, "A small cat. " * 30)
    assert result.status == 2 and "pipe it in" in result.err
    (table := tmp_path / "pairs.csv").write_text("cat,Katze\n", encoding="utf-8")
    assert "translated whole" in cli("translate", folders.translator, table).err
    result = cli("translate", table, folders.translator)
    assert result.status == 2 and "Give MODEL before" in result.err
    notes = []
    translate(translator, str(table), max_tokens=1, note=notes.append)
    assert "pass Path(" in notes[0]


def test_no_input_gives_no_output(cli, folders, stdin):
    stdin(b"")
    result = cli("translate", folders.translator)
    assert (result.status, result.out) == (0, "")


def test_a_slow_pipe_is_answered_line_by_line(cli, folders, monkeypatch):
    reading, writing = os.pipe()
    answered, in_time = threading.Semaphore(0), []

    def type_slowly():
        with os.fdopen(writing, "wb", buffering=0) as pipe:
            for line in (b"a cat\n", "从前\n".encode()):
                pipe.write(line)
                in_time.append(answered.acquire(timeout=20))

    monkeypatch.setattr(decoding, "text_writer", lambda: lambda text: answered.release())
    with os.fdopen(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        typist = threading.Thread(target=type_slowly)
        typist.start()
        cli("translate", folders.translator)
        typist.join()
    assert in_time == [True, True]


def test_a_language_model_is_pointed_to_generate(cli, folders):
    result = cli("translate", folders.writer)
    assert result.status == 2 and "generate" in result.err


def test_a_chat_model_translates_by_answering_each_line(talker):
    bundle = replace(talker, tokenizer=for_chat(talker.tokenizer))
    settings = {"max_tokens": 8, "note": print}
    answers = [chat(bundle, temperature=0, **settings).say(line) for line in LINES]
    expected = [" ".join(answer.splitlines()).strip() for answer in answers]
    assert translate(bundle, LINES, beam=1, **settings).texts == expected


def test_a_setting_that_is_not_followed_is_said(translator):
    notes = []
    translate(replace(translator, generation={"diversity_penalty": 0.5}), [], note=notes.append)
    assert "diversity_penalty" in notes[0]
