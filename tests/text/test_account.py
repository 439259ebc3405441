"""Every piece of text in a file is used, or named and counted."""

import csv
import json
import random
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from glassformer.errors import UserError
from glassformer.text.account import Account
from glassformer.text.corpus import read_corpus
from glassformer.text.pairs import read_pairs

CASES = Path(__file__).parents[1] / "cases"
NAMES = ["text", "Text", "body", "en", "de", "title", "notes", "id", "input", "output", "verse"]


def documents(path, **options):
    account, texts = Account(), [""]
    for text, ends_document in read_corpus([path], account=account, **options):
        texts[-1] += text
        if ends_document:
            texts.append("")
    return texts[:-1], account


def written(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def test_poems_in_sections_are_the_documents():
    book = json.loads((CASES / "nested_poems.json").read_bytes())
    poems = ["\n".join(x["paragraphs"]) for part in book["content"] for x in part["content"]]
    for field in (None, "paragraphs", "content.paragraphs", "content.content.paragraphs"):
        texts, account = documents(CASES / "nested_poems.json", field=field)
        assert texts == poems and len(texts) == 32
        assert account.left_out == {
            "the field 'title' beside the list 'content'": 1,
            "the field 'type'": 8,
            "the field 'content.chapter'": 32,
        }


def test_notes_that_outweigh_the_poems_are_not_guessed():
    with pytest.raises(UserError, match=r"notes \(77%\), paragraphs.*--field"):
        documents(CASES / "poems_with_notes.json")
    texts, account = documents(CASES / "poems_with_notes.json", field="paragraphs")
    assert texts[0] == "The pear hangs green."
    assert account.left_out["the field 'notes'"] == len(texts)


def test_a_guess_is_checked_again_at_the_end(tmp_path):
    records = [{"body": "A pear."}] * 300 + [{"verse": "A plum, at length."}] * 300
    with pytest.raises(UserError, match=r"verse .* body"):
        documents(written(tmp_path / "a.json", records))


def test_ids_and_links_do_not_outweigh_the_text(tmp_path):
    records = [{"verse": "A pear.", "hash": "0f3a" * 9, "from": "https://example.org/pear"}] * 2
    assert documents(written(tmp_path / "a.json", records))[0] == ["A pear."] * 2


@pytest.mark.parametrize("field", [None, "text", "2"])
def test_a_table_is_records(field):
    with (CASES / "text_column.csv").open(newline="", encoding="utf-8") as file:
        expected = [row["text"] for row in csv.DictReader(file)]
    texts, account = documents(CASES / "text_column.csv", field=field)
    assert texts == expected and len(texts) == 60
    assert account.left_out == {"the field 'id'": 60, "the field 'label'": 60}


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.csv", "text\nA pear, green.\nA plum, red.\n", None),
        ("a.csv", 'text\n"A pear, green."\n"A plum, red."\n', None),
        ("a.csv", '"A pear, green."\n"A plum, red."\n', None),
        ("a.csv", 'Vers;Sinn\n"A pear, green.";Birne\n"A plum, red.";Pflaume\n', "vers"),
        ("a.txt", "Vers\tSinn\nA pear, green.\tBirne\nA plum, red.\tPflaume\n", "vers"),
        ("a.tsv", "1\tA pear, green.\n2\tA plum, red.\n", None),
    ],
)
def test_tables_of_other_shapes(tmp_path, name, content, field):
    texts, _ = documents(written(tmp_path / name, content), field=field)
    assert texts == ["A pear, green.", "A plum, red."]


def test_labels_do_not_stand_in_for_an_empty_text_column(tmp_path):
    with pytest.raises(UserError, match="--field"):
        documents(written(tmp_path / "a.csv", "id,text,label\n1,,ripe\n2,,ripe\n"))


def test_a_table_of_pairs_is_not_guessed_to_be_text():
    with pytest.raises(UserError, match="--field, or --pairs"):
        documents(CASES / "en_de.tsv")


@pytest.mark.parametrize("separator", ",\t")
def test_cells_of_many_lines_may_straddle_the_batches_of_a_table(tmp_path, separator):
    texts = [
        f'Pear {n}, "green"\tand\n' * size + "so." for n, size in enumerate([9, 150_000, 1] * 2)
    ]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    found, account = documents(tmp_path / "a.csv")
    assert list(map(hash, found)) == list(map(hash, texts))
    assert account.left_out == {"the field 'id'": 6}


def test_a_cell_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("glassformer.text.delimited.MAX_RECORD", 1 << 20)
    with pytest.raises(UserError, match="quote that is not closed"):
        documents(written(tmp_path / "a.csv", 'id,text\n1,"' + ("pear " * 99 + "\n") * 9_000))


def test_an_end_token_ends_a_document():
    texts, account = documents(CASES / "stories.txt")
    lines = (CASES / "stories.txt").read_text(encoding="utf-8").splitlines()
    assert texts == lines[::2] and len(texts) == 60 and not account.left_out


@pytest.mark.parametrize("block", [2, 7, 50, 1 << 17])
def test_an_end_token_is_a_word_only_inside_a_sentence(tmp_path, monkeypatch, block):
    monkeypatch.setattr("glassformer.text.archives.BLOCK_BYTES", block)
    mentions = 'The token <|endoftext|> ends it, so write "<|endoftext|>".'
    texts = ["One.", "Two." * 50, mentions, "Four.", "  Five." * 30, "Six."]
    ends = ["<|endoftext|>", " <|endoftext|>\n", "\n<|endoftext|>\n" * 2, "</s>", "\n</s>\n", ""]
    content = "<|endoftext|>" + "".join(map(str.__add__, texts, ends))
    path = written(tmp_path / "a.txt", content.replace("</s>  Five", "</s>\n  Five"))
    assert documents(path, end_tokens=["</s>"])[0] == texts
    assert len(documents(path)[0]) == 4


def test_keys_that_collide_are_counted(tmp_path):
    path = written(tmp_path / "a.jsonl", '{"Text": "a", "text": "b", "text": "c"}\n' * 2)
    texts, account = documents(path)
    assert texts == ["c", "c"] and sorted(account.left_out.values()) == [2, 2]
    path = written(tmp_path / "a.csv", "en,de,en\nYes.,Ja.,Yea.\n")
    assert read_pairs(path, "1,2").left_out == {"the column 'en'": 1}


def test_a_short_first_pair_is_no_header(tmp_path):
    pairs = read_pairs(CASES / "greeting_first.tsv")
    assert (len(pairs), pairs.sources[0], pairs.left_out) == (41, "Good morning", {})
    named = read_pairs(CASES / "greeting_first.tsv", "Guten Morgen,Good morning")
    assert named.sources == pairs.targets[1:] and "is taken as its header" in named.layout


@pytest.mark.parametrize("columns", [None, "1,2", "2,1", "de,en"])
def test_validation_columns_are_matched_by_name(columns):
    training = read_pairs(CASES / "en_de.tsv", columns)
    validation = read_pairs(CASES / "de_en_validation.tsv", columns, like=training)
    assert validation.sources[0][:8] == training.sources[0][:8] != validation.targets[0][:8]


def test_validation_columns_with_other_names(tmp_path):
    def read(header, like=None):
        return read_pairs(written(tmp_path / "a", f"{header}One.\tTwo.\n"), like=like)

    training = read("en\tde\n")
    assert read("German\tEnglish\n", training).sources == ["Two."]
    assert read("source\ttarget\n", training).sources == read("", training).sources == ["One."]
    for header, like in [("en\tfr\n", training), ("", read("target\tsource\n"))]:
        with pytest.raises(UserError, match="Give its columns the same names"):
            read(header, like)


def test_code_keeps_its_lines_or_is_said_to_lose_them(tmp_path):
    pairs = read_pairs(CASES / "code_answers.csv", keep_lines=True)
    assert pairs.targets[0] == 'def colour():\n    name = "green"\n    return name'
    assert "line breaks" not in pairs.layout
    assert "line breaks become spaces: 4" in read_pairs(CASES / "code_answers.csv").layout
    path = written(tmp_path / "a.csv", 'question,answer\n Go on. ,"\n    a = 1\n    b = 2\n"')
    pairs = read_pairs(path, keep_lines=True)
    assert (pairs.sources, pairs.targets) == (["Go on."], ["    a = 1\n    b = 2"])


def test_an_input_is_part_of_the_source_or_is_counted():
    path = CASES / "alpaca_some_inputs.json"
    pairs = read_pairs(path)
    assert (pairs.sources[0], pairs.left_out) == ("Name its colour. a pear", {})
    assert read_pairs(path, like=pairs).sources == pairs.sources
    assert read_pairs(path, "instruction,output").left_out == {"the field 'input'": 4}


def test_a_memory_is_pairs():
    pairs = read_pairs(CASES / "memory.tmx")
    assert (pairs.sources[2], pairs.targets[2], len(pairs)) == ("A cherry.", "Eine Kirsche.", 3)


def test_an_encoding_that_ties_with_another_is_asked_for():
    with pytest.raises(UserError, match=r"Ł5.*cp1250.*£5.*cp1252.*--encoding"):
        documents(CASES / "pounds.txt")
    assert "£5" in documents(CASES / "pounds.txt", encoding="cp1252")[0][0]


def test_one_odd_byte_does_not_decide_against_the_western_code_page(tmp_path):
    (tmp_path / "a").write_bytes(("The lazy dog. " * 50 + "It costs £5.").encode("cp1252"))
    with pytest.raises(UserError, match=r"£5.*cp1252"):
        documents(tmp_path / "a")


@pytest.mark.parametrize(("name", "no", "yes"), [("label", False, True), ("weight", 0.0, 1)])
def test_rejected_rows_are_never_pairs(tmp_path, name, no, yes):
    records = [{"en": "No.", "de": "Ja.", name: no}, {"en": "Yes.", "de": "Ja.", name: yes}]
    table = f"en,de,{name}\nNo.,Ja.,{no}\nYes.,Ja.,{yes}\n"
    for path in (written(tmp_path / "a.json", records), written(tmp_path / "a.csv", table)):
        pairs = read_pairs(path)
        assert (pairs.sources, pairs.left_out) == (
            ["Yes."],
            {f"rows that their {name!r} rejects": 1},
        )


class Marked:
    """Random data in which each string is unique, and is remembered with the name above it."""

    def __init__(self, seed):
        self.random, self.numbers, self.names = random.Random(seed), count(), {}

    def text(self, name):
        text = f"Mark <{next(self.numbers)}> " + "pear " * self.random.choice([1, 1, 30]) + "é."
        self.names[text] = name.lower()
        return text

    def value(self, name, depth):
        kind = self.random.randrange(9 if depth else 6)
        if kind == 4:
            return self.random.choice(["null", "7", '" "', "[]"])
        if kind == 5:
            return json.dumps([self.text(name), self.random.choice([self.text, len])(name)])
        if kind == 6:
            return self.record(self.random.choices(NAMES, k=2), depth - 1, name)
        if kind > 6:
            items = [self.value(name, depth - 1) for _ in range(2)]
            return f"[{', '.join(items)}]"
        return json.dumps(self.text(name))

    def record(self, names, depth, above=None):
        """As text, since a dict cannot hold a key twice."""
        return "{" + ", ".join(f'"{x}": {self.value(above or x, depth)}' for x in names) + "}"

    def json(self):
        names = self.random.choices(NAMES, k=self.random.randint(1, 4))
        records = [self.record(names[self.random.random() < 0.1 :], 2) for _ in range(3)]
        form = self.random.randrange(3)
        if form == 2:
            return f'{{"about": "{self.text("about")}", "data": [{", ".join(records)}]}}'
        return f"[{', '.join(records)}]" if form else "\n".join(records)

    def table(self):
        names = ["en", "de", *self.random.choices(NAMES, k=self.random.randint(0, 3))]
        self.random.shuffle(names)
        cell = lambda name: self.text(name) if self.random.random() < 0.9 else ""  # noqa: E731
        rows = [[self.text("title rows")]] if self.random.random() < 0.3 else []
        rows += [names, *(list(map(cell, names)) for _ in range(4))]
        return "".join("\t".join(row) + "\n" for row in rows)


@pytest.mark.parametrize("suffix", ["json", "tsv"])
def test_no_text_is_both_unused_and_unreported(tmp_path, suffix):
    n_read = 0
    for seed in range(100):
        marked = Marked(seed)
        path = written(
            tmp_path / f"a.{suffix}", marked.json() if suffix == "json" else marked.table()
        )
        readings = []
        for field in (None, marked.random.choice(NAMES)):
            with suppress(UserError):
                texts, account = documents(path, field=field, encoding="utf-8")
                readings.append((texts, account.left_out, []))
        for columns in (None, "1,2"):
            with suppress(UserError):
                pairs = read_pairs(path, columns, "utf-8")
                readings.append(
                    (pairs.sources + pairs.targets, pairs.left_out, pairs.columns.values())
                )
        for texts, left_out, sides in readings:
            used, reasons = "".join(texts), " ".join(left_out).replace(str(path), "")
            if "no source or no target" in left_out:
                reasons += "".join(f"'{side}" for side in sides)
            for text, name in marked.names.items():
                is_named = f"'{name}" in reasons.lower() or (
                    name == "title rows" and name in reasons
                )
                assert text in used or is_named, (seed, text, left_out)
        n_read += len(readings)
    assert n_read > 100


SCENES = [
    {
        "name": f"scene_{word}",
        "setting": f"At the {word}.",
        "conversation": [
            {"no": n, "en": f"This {word} has {n} doors.", "de": f"Hier sind {n} Türen offen."}
            for n in (2, 3)
        ],
    }
    for word in ("shop", "bank", "station")
]


def test_pairs_in_a_list_inside_each_record_are_found_by_their_names(tmp_path):
    lines = [line for scene in SCENES for line in scene["conversation"]]
    for records in (SCENES, [{"scenes": SCENES[:1]}, {"scenes": SCENES[1:]}]):
        pairs = read_pairs(written(tmp_path / "a.json", records), "de,en")
        assert list(zip(pairs.sources, pairs.targets, strict=True)) == [
            (line["de"], line["en"]) for line in lines
        ]
        assert [reason.split(".")[-1][-5:] for reason in pairs.left_out] == ["name'", "ting'"]
    pairs = read_pairs(written(tmp_path / "a.json", SCENES), "setting,conversation.de")
    assert pairs.sources == [scene["setting"] for scene in SCENES for _ in range(2)]
    assert pairs.left_out["the field 'conversation.en'"] == 6


def test_the_labels_of_a_list_are_not_guessed_to_be_the_pairs(tmp_path):
    with pytest.raises(UserError, match=r"'conversation.de', 'conversation.en'.*--columns"):
        read_pairs(written(tmp_path / "a.json", SCENES))
    named = [{"en": "Hi.", "de": "Hallo.", "edits": x["conversation"]} for x in SCENES]
    for columns in (None, "en,de"):
        assert read_pairs(written(tmp_path / "a.json", named), columns).targets == ["Hallo."] * 3


def test_a_target_loses_an_end_token_that_is_written_out(tmp_path):
    rows = "Hi.\tHallo.<|endoftext|>\nNo.\tNein. </s>\nNot this.\tNicht <s>das</s>\n"
    pairs = read_pairs(written(tmp_path / "a.tsv", rows))
    assert pairs.targets == ["Hallo.", "Nein.", "Nicht <s>das</s>"]
    assert list(pairs.left_out.values()) == [2]


@pytest.mark.parametrize(
    ("first", "n_pairs"),
    [
        ("Original English Sentence\tMachine-made Russian Translation", 5),
        ("I speak English\tIch spreche Englisch", 6),
        ("Answer the question\tBeantworte die Frage", 6),
    ],
)
def test_a_header_may_describe_its_columns_in_a_few_words(tmp_path, first, n_pairs):
    rows = [f"We have {word} here.\tУ нас есть {word}." for word in "abcde"]
    assert len(read_pairs(written(tmp_path / "a.tsv", "\n".join([first, *rows])))) == n_pairs


def test_the_columns_that_a_question_gives_as_its_example_are_no_ids(tmp_path):
    rows = [f"{word}_key,A {word},Ein {word},Un {word}" for word in ("taxi", "hotel", "bus")]
    with pytest.raises(UserError, match="as in --columns 2,3"):
        read_pairs(written(tmp_path / "a.csv", "\n".join(["key,en,de,fr", *rows])))
