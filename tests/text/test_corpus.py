import gzip
import json
import sys
import tracemalloc
from unittest.mock import patch

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from glassformer.errors import UserError
from glassformer.text import corpus, files, json_values
from glassformer.text.account import Account
from glassformer.text.bpe import WORD_PATTERN
from glassformer.text.corpus import cut_document, read_corpus
from glassformer.text.records import read_records

POEMS = [
    {"id": "0f3a" * 9, "title": "春晓", "paragraphs": ["春眠不觉晓，处处闻啼鸟。", "夜来风雨声。"]},
    {
        "id": "77b1" * 9,
        "title": "静夜思",
        "paragraphs": ["床前明月光，疑是地上霜。", "举头望明月。"],
    },
]
TEXTS = ["\n".join(poem["paragraphs"]) for poem in POEMS]


def documents(path, content=None, note=None, **options):
    account = options.setdefault("account", Account())
    if content is not None:
        path.write_text(content, encoding="utf-8")
    texts = [""]
    for text, ends_document in read_corpus([path], **options):
        texts[-1] += text
        texts += [""] * ends_document
    for line in account.lines() if note else []:
        note(line)
    return texts[:-1]


@given(
    st.lists(st.text("ab1' \n\t.。好_", max_size=6), min_size=30),
    st.sampled_from([" ", "\n", "，"]),
)
def test_pieces_split_into_the_words_of_the_whole(fragments, border):
    text = f"a{border}".join(fragments)
    with patch.object(corpus, "PIECE", 10):
        pieces = [piece.text for piece in cut_document([text[:50], text[50:]])]
    assert "".join(pieces) == text and max(map(len, pieces)) <= 20
    ours = pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), behavior="isolated")
    for splitter in (ours, pre_tokenizers.ByteLevel(add_prefix_space=False)):
        words = [word for piece in pieces for word, _ in splitter.pre_tokenize_str(piece)]
        assert words == [word for word, _ in splitter.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("name", "opening", "unit", "closing"),
    [
        ("line.txt.gz", "", "x" * 1000, ""),
        ("list.json.gz", "[", f'{{"text": "{"word " * 1000}"}},', '{"text": "end"}]'),
    ],
    ids=["one line", "one JSON list"],
)
def test_a_large_file_is_never_held_whole(tmp_path, name, opening, unit, closing):
    text = opening + unit * (40_000_000 // len(unit)) + closing
    (tmp_path / name).write_bytes(gzip.compress(text.encode(), 1))
    documents(tmp_path / "warm.txt", "The detector loads its tables once.")
    tracemalloc.start()
    size = sum(len(piece.text) for piece in read_corpus([tmp_path / name]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size > 39_000_000 and peak < 20_000_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(POEMS, indent=2)),
        ("a.JSON", json.dumps({"version": "1", "data": POEMS})),
        ("a.jsonl", "\n\n".join(map(json.dumps, POEMS))),
        ("a.txt", "\n".join(map(json.dumps, POEMS))),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({poem["title"]: poem for poem in POEMS})),
        ("a.json", json.dumps({"text": TEXTS, "label": [0, 1]})),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS))})),
        ("a.jsonl", "\n".join(json.dumps({"n": "1", "Doc": {"Verse": text}}) for text in TEXTS)),
    ],
    ids=range(9),
)
def test_each_record_is_a_document(tmp_path, name, content):
    assert documents(tmp_path / name, content) == TEXTS


@given(
    st.lists(
        st.dictionaries(st.text(), st.text() | st.integers() | st.lists(st.booleans())), min_size=2
    ),
    st.integers(1, 200),
    st.booleans(),
)
def test_records_are_those_of_the_json_module_however_the_text_is_cut(values, size, as_lines):
    text = "\n".join(map(json.dumps, values)) if as_lines else json.dumps(values, indent=1)
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    assert list(read_records(chunks, "file")) == values


def streamed(text, size=1):
    with patch.object(json_values, "MAX_WHOLE_LIST", 1), patch.object(json_values, "_SLICE", size):
        return list(read_records([text], "file"))


@given(
    st.lists(st.dictionaries(st.text(max_size=2), st.text('\\",\t\nuN😀é') | st.integers())),
    st.integers(1, 30),
    st.booleans(),
)
def test_a_streamed_list_is_that_of_the_json_module(values, size, as_ascii):
    values = [{"text": ["NaN", 1.5, None, [True], {}]}, [[]], *values]
    assert streamed(json.dumps(values, ensure_ascii=as_ascii), size) == values


@given(
    st.lists(
        st.fixed_dictionaries(
            {"a": st.text('{"a,]\n') | st.lists(st.just({"a": 1}), max_size=2)},
            optional={"b": st.just('},{"a"')},
        ),
        min_size=1,
    ),
    st.integers(1, 60),
    st.sampled_from([None, 1]),
)
def test_a_long_list_is_cut_only_between_its_records(values, size, indent):
    text = json.dumps(values, indent=indent) * 2
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    with patch.object(json_values, "MAX_WHOLE_LIST", 40):
        assert list(read_records(chunks, "file")) == values * 2


def test_an_error_late_in_a_long_list_has_its_line():
    lines = ["[\n", *['{"a": 1},\n'] * 50, '{"a": b},\n', '{"a": 1}]']
    with patch.object(json_values, "MAX_WHOLE_LIST", 40), pytest.raises(UserError, match="Line 52"):
        list(read_records(lines, "file"))


def test_a_streamed_list_may_have_what_python_writes_and_reads():
    text = '[{"a": NaN, "b": "x,\ty\n", "c": "\\ud83d,", "d": "\\ude00", "e": 1, "e": -Infinity}]'
    expected = {"a": None, "b": "x,\ty\n", "c": "\ud800,", "d": "\ud800", "e": None, "e (2)": 1}
    assert streamed(text) == streamed(text, 1000) == [expected]


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ('{"a": b}\n]', "Line 4 "),
        ('{"a": 1}\n{"a": 2}]', "Line 5 "),
        ('{"a": 1}', "Line 4 "),
        ("[" * 2_000, "nested too deeply"),
        ("1" * 5_000 + "]", "number is too long"),
    ],
    ids=range(5),
)
def test_an_error_in_a_streamed_list_names_its_line(ending, message, size):
    with pytest.raises(UserError, match=message):
        streamed('[\n{"a": "x, \\"y"},\n{"a": [1, 2]},\n' + ending, size)


def test_an_unclear_field_is_asked_for(tmp_path):
    path, content = tmp_path / "a.jsonl", '{"question": "Why?", "answer": "Because."}\n' * 2
    with pytest.raises(UserError, match=r"answer \(67%\), question \(33%\)\. Use --field"):
        documents(path, content)
    assert documents(path, field="Question") == ["Why?"] * 2
    with pytest.raises(UserError, match="Did you mean 'answer'"):
        documents(path, field="answers")


def test_records_without_text_are_counted(tmp_path):
    notes, content = [], '{"text": "a"}\n{"text": null}\n{"other": 1}\n{"text": "\\ud83d"}'
    assert documents(tmp_path / "a.jsonl", content, note=notes.append) == ["a"]
    assert notes[0].endswith("no valid text in 'text': 3.")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[" * 1_000_000, "nested too deeply"),
        ('{"a":' * 90_000, "nested too deeply"),
        ('{"text": "a"}\n{"text": "b"}\n{"text": c}', "Line 3 .* not valid JSON"),
        ('[{"text": "a"}, {"text": "b"}', "not valid JSON"),
        ('{"text": "' + "x" * 2_000_000, "record of over"),
        ("[]", "is empty"),
    ],
    ids=range(6),
)
def test_broken_json_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(files, "MAX_RECORD", 500_000)
    with pytest.raises(UserError, match=message):
        documents(tmp_path / "a.json", content)


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_folder_is_read_in_order_and_says_what_it_skips(tmp_path, encoding):
    contents = {
        "b.py": b"second",
        "a.py": b"first",
        "__init__.py": b"",
        ".git/config": b"hidden",
        "logo.png": b"\x89PNG\r\n\x1a\n" + bytes(range(256)),
        "program": "\0\0code in wide letters\0".encode("utf-16"),
        "package.json": b'{"name": "x", "description": "A package with settings only"}',
        "tsconfig.json": b"{ // not JSON\n}",
        "sub/poems.json": json.dumps(POEMS).encode(),
    }
    for name, data in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    if sys.platform != "win32":  # where only an administrator may make links
        (tmp_path / "sub/loop").symlink_to(tmp_path)
    notes = []
    assert documents(tmp_path, encoding=encoding, note=notes.append) == ["first", "second", *TEXTS]
    for name in (".git", "logo.png", "program", "package.json", "tsconfig.json"):
        assert name in " ".join(notes)


def test_models_and_runs_inside_a_folder_are_not_its_text(tmp_path):
    for name in ("old/model.safetensors", "old/loss.svg", "new/checkpoint/request.json", "a.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name, encoding="utf-8")
    notes = []
    assert documents(tmp_path, note=notes.append) == ["a.txt"]
    assert notes == [f"Left out, files in {tmp_path}, as a model (new, old): 2."]


def test_guessed_encodings_are_said_but_not_without_end(tmp_path):
    for n in range(12):
        (tmp_path / f"{n}.txt").write_bytes(TEXTS[0].encode("gb18030"))
    notes = []
    assert documents(tmp_path, note=notes.append) == TEXTS[:1] * 12
    assert "春眠" in notes[0] and notes[10].endswith("not shown: 2.")


def test_nothing_to_read_is_refused(tmp_path):
    with pytest.raises(UserError, match="has no text"):
        documents(tmp_path)
    with pytest.raises(UserError, match="No such file"):
        documents(tmp_path / "absent.txt")
    with pytest.raises(UserError, match="is empty"):
        documents(tmp_path / "blank.txt", "\n\n")


def test_real_corpora(shared):
    (book,) = documents(shared / "data/alice.txt")
    assert book == (shared / "data/alice.txt").read_text(encoding="utf-8-sig")
    poems = json.loads((shared / "data/tang300.json").read_bytes())
    assert documents(shared / "data/tang300.json") == ["\n".join(p["paragraphs"]) for p in poems]
