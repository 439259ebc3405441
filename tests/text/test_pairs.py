import csv
import gzip
import io
import json
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassformer.errors import UserError
from glassformer.text.pairs import Pairs, read_aligned, read_pairs
from glassformer.training.holdout import split_pairs

PAIRS = [
    ("Hi.", "Hallo."),
    ("Yes, of course; come in.", "Ja, natürlich; komm herein."),
    ('"Stop," he said.', '"Halt", sagte er.'),
    ("The trees bloom early this year.", "Die Bäume blühen dieses Jahr früh."),
    ('"A lone quote opens this.', "Hier fehlt es."),
    ('It is 5" long.', 'Und hier schließt eines."'),
]
ENGLISH, GERMAN = zip(*PAIRS, strict=True)
DATES = [(f"May {day}, 2021", f"2021-05-{day}") for day in range(10, 16)]
CREDIT = "CC-BY 2.0 (France) Attribution: example #{}"


def sheet(rows, separator=",", quoting=csv.QUOTE_MINIMAL):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, quoting=quoting).writerows(rows)
    return out.getvalue()


def raw(rows, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in rows)


def json_lines(records):
    return "\n".join(map(json.dumps, records))


def read(tmp_path, content, columns=None, encoding="utf-8"):
    (tmp_path / "pairs").write_bytes(content.encode(encoding))
    with chdir(tmp_path):
        return read_pairs(Path("pairs"), columns)


def listed(pairs):
    return list(zip(pairs.sources, pairs.targets, strict=True))


LAYOUTS = {
    "tabs": raw(PAIRS),
    "tabs from a spreadsheet": sheet(PAIRS, "\t"),
    "tabs, all quoted": sheet(PAIRS, "\t", csv.QUOTE_ALL),
    "commas": sheet(PAIRS),
    "semicolons": sheet(PAIRS, ";"),
    "three bars": raw(PAIRS, " ||| "),
    "Excel's hint": "sep=;\r\n" + sheet(PAIRS, ";"),
    "a header": sheet([("English", "German"), *PAIRS]),
    "a header of field names": sheet([("satz_a", "satz_b"), *PAIRS]),
    "a header that turns the columns round": raw([("Target", "Source"), *(p[::-1] for p in PAIRS)]),
    "a title": sheet([("My sentences", ""), ("", ""), ("en", "de"), *PAIRS], ";"),
    "a title and no header": "Sentences for Monday\n\n" + raw(PAIRS),
    "metadata": sheet([("Exported", "2024-01-05"), ("By", "me"), (), ("en", "de"), *PAIRS]),
    "metadata and no header": raw([("Exported:", "2024-01-05"), ("By:", "me"), (), *PAIRS]),
    "a comment": "# from class, week 2\n" + sheet(PAIRS),
    "empty rows": sheet([*PAIRS[:2], (), ("", ""), (" ",), *PAIRS[2:], (), ()]),
    "empty columns": sheet([("", a, "", b, "") for a, b in PAIRS]),
    "credits": raw([(*pair, CREDIT.format(n)) for n, pair in enumerate(PAIRS)]),
    "ids": raw([(str(n), a, str(n + 90), b) for n, (a, b) in enumerate(PAIRS)]),
    "an index from pandas": sheet([("", "x", "y"), *((n, *p) for n, p in enumerate(PAIRS))]),
    "a column of notes": raw([("en", "de", "Notes"), *((*p, p[0][::-1]) for p in PAIRS)]),
    "a few notes under any name": sheet(
        [("Satz", "Sinn", "Tipp"), (*PAIRS[0], "kurz"), *PAIRS[1:]]
    ),
    "a date after the pair": sheet([(*pair, f"2024-01-0{n}") for n, pair in enumerate(PAIRS, 1)]),
    "only the target named": sheet([("Translation", "Satz"), *(p[::-1] for p in PAIRS)]),
    "the languages in every row": sheet([("English", "German", *pair) for pair in PAIRS]),
    "CR CR LF": sheet(PAIRS).replace("\r\n", "\r\r\n"),
    "spaces after commas": ", ".join(sheet(PAIRS, "\t", csv.QUOTE_ALL).split("\t")),
    "JSON": json.dumps([{"id": n, "en": a, "de": b} for n, (a, b) in enumerate(PAIRS)]),
    "JSON by id": json.dumps({n: {"en": a, "de": b} for n, (a, b) in enumerate(PAIRS)}),
    "JSON columns": json.dumps({"en": ENGLISH, "de": GERMAN}),
    "JSON from pandas": json.dumps({"en": dict(enumerate(ENGLISH)), "de": dict(enumerate(GERMAN))}),
    "JSON lists": json.dumps(PAIRS),
    "JSON Lines of lists": json_lines(PAIRS),
    "JSON Lines": json_lines({"target": b, "source": a} for a, b in PAIRS),
    "translation records": json_lines({"translation": {"en": a, "de": b}} for a, b in PAIRS),
}


LEFT_OUT = {
    "a title": {"title rows of pairs, from 'My sentences'": 1},
    "a title and no header": {"title rows of pairs, from 'Sentences for Monday'": 1},
    "metadata": {"title rows of pairs, from 'Exported, 2024-01-05'": 2},
    "metadata and no header": {"title rows of pairs, from 'Exported:, 2024-01-05'": 2},
    "a comment": {"title rows of pairs, from '# from class, week 2'": 1},
    "credits": {"column 3": 6},
    "ids": {"column 1": 6, "column 3": 6},
    "an index from pandas": {"column 1": 6},
    "a column of notes": {"the column 'Notes'": 6},
    "a few notes under any name": {"the column 'Tipp'": 1},
    "a date after the pair": {"column 3": 6},
    "the languages in every row": {"column 1": 6, "column 2": 6},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pairs(tmp_path, layout):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        pairs = read(tmp_path, LAYOUTS[layout], encoding=encoding)
        assert (listed(pairs), pairs.left_out) == (PAIRS, LEFT_OUT.get(layout, {}))


sentences = st.text('ab ,;"\t\n好', max_size=12).map(lambda text: f"A{text}.")


@given(st.lists(st.tuples(sentences, sentences), min_size=1), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_reads_back(tmp_path, rows, separator):
    rows = [("Two\nlines.", "One."), *rows]
    pairs = read(tmp_path, sheet([("source", "target"), *rows], separator))
    assert listed(pairs) == [tuple(cell.replace("\n", " ") for cell in row) for row in rows]


def test_a_lone_quote_in_csv_swallows_no_rows(tmp_path):
    rows = [('"Open.', "Offen."), ("Next.", "Weiter."), ('A "b" c.', "D."), ("End.", "Ende.")]
    assert listed(read(tmp_path, raw(rows, ","))) == rows


def test_two_lone_quotes_in_tsv_swallow_no_rows(tmp_path):
    rows = [("One.", '"Eins.'), ("Two.", "Zwei."), ("Three.", 'Drei."')]
    assert listed(read(tmp_path, raw(rows))) == rows


def test_a_first_record_without_its_source_does_not_swap_the_sides(tmp_path):
    pairs = read(tmp_path, json_lines([{"de": "Allein."}, {"en": "Hi.", "de": "Hallo."}]))
    assert (listed(pairs), pairs.left_out) == (PAIRS[:1], {"no source or no target": 1})


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header", [[], [("写法", "标准格式")]])
def test_dates_may_be_a_side(tmp_path, separator, header):
    assert listed(read(tmp_path, sheet(header + DATES, separator))) == DATES


def test_a_column_with_gaps_does_not_turn_the_separator_into_a_comma(tmp_path):
    rows = [(*date, "check" * (n % 2)) for n, date in enumerate(DATES * 4)]
    content = sheet([("Datum", "ISO", "Tipp"), *rows], ";")
    assert listed(read(tmp_path, content, columns="1,2")) == DATES * 4


def test_a_guessed_encoding_is_said_with_the_letters_that_it_gives(tmp_path):
    assert "is read as" not in read(tmp_path, raw(PAIRS), encoding="utf-16").layout
    layout = read(tmp_path, raw(PAIRS), encoding="cp1252").layout
    assert "is read as" in layout and "natürlich" in layout and "--encoding" in layout


def test_a_word_list_has_no_header(tmp_path):
    rows = [("dog", "Hund"), ("cat", "Katze"), ("to", "zu"), ("from", "von"), ("tree", "Baum")]
    assert listed(read(tmp_path, raw(rows))) == rows


@pytest.mark.parametrize(
    ("layout", "columns"),
    [("tabs", "2,1"), ("a header", "german, ENGLISH"), ("translation records", "de,en")],
)
def test_columns_are_swapped_by_number_or_name(tmp_path, layout, columns):
    assert listed(read(tmp_path, LAYOUTS[layout], columns)) == [pair[::-1] for pair in PAIRS]


def test_what_is_left_out_is_counted_and_the_layout_is_said(tmp_path):
    rows = [("Title",), ("en", "de"), *PAIRS, ("Alone.",), ("", "Allein."), ("A", "tab.", "B.")]
    pairs = read(tmp_path, raw(rows))
    assert listed(pairs) == PAIRS
    assert pairs.left_out == {
        "no source or no target": 2,
        "more columns than the other rows": 1,
        "title rows of pairs, from 'Title'": 1,
    }
    assert pairs.layout == ("Columns separated by tabs: the source is 'en' and the target is 'de'.")


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (raw([(a, b, a[::-1]) for a, b in PAIRS]), None, "not clear.*--columns"),
        (json_lines([{"instruction": "a", "input": "b", "reply": "c"}]), None, "not clear"),
        (sheet([(*date, a) for date, a in zip(DATES, ENGLISH, strict=True)]), None, "not clear"),
        (sheet([("Satz", "Translation", "Source"), *((*p, "Book") for p in PAIRS)]), None, "clear"),
        (json_lines({"source": "web", "text": a, "target": b} for a, b in PAIRS), None, "clear"),
        (json.dumps({"en": ENGLISH, "de": GERMAN[1:]}), None, "'en' has 6, 'de' has 5"),
        (raw([pair[:1] for pair in PAIRS]), None, "does not have two columns"),
        (raw([(a, CREDIT) for a, _ in PAIRS]), None, "needs two columns"),
        ("a," * 20_000, None, "over 1,000 columns"),
        ("source,target\n", None, "no pairs"),
        (raw(PAIRS), "1,3", "Unknown column '3'"),
        (raw(PAIRS), "1", "a source and a target"),
        (raw(PAIRS), "1,1", "twice"),
    ],
    ids=range(13),
)
def test_an_unclear_file_is_refused_with_its_cause(tmp_path, content, columns, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, columns)


def test_aligned_files_keep_tabs_and_quotes_and_stay_aligned(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress('a\tb\n"c\n\nd\u2028e\x85f\x0cg\nh'.encode()))
    (tmp_path / "b").write_bytes(b"1\r\n2\r\n3\r\n4\r\n5\r\n\r\n\r\n")
    pairs = read_aligned(tmp_path / "a", tmp_path / "b")
    assert listed(pairs) == [("a\tb", "1"), ('"c', "2"), ("d\u2028e\x85f\x0cg", "4"), ("h", "5")]
    assert pairs.left_out == {"no source or no target": 1}


def test_misaligned_files_are_refused_with_both_counts(tmp_path):
    (tmp_path / "a").write_text("x\n" * 1200, encoding="utf-8")
    (tmp_path / "b").write_text("y\n" * 1199, encoding="utf-8")
    with pytest.raises(UserError, match=r"has 1,200 lines but .* has 1,199"):
        read_aligned(tmp_path / "a", tmp_path / "b")


def test_a_split_is_shuffled_and_shares_no_source():
    sources = ["x" * n for n in range(1, 200) for _ in range(3)]
    pairs = Pairs(sources, list(map(str, range(len(sources)))))
    training, validation = split_pairs(pairs, 60, seed=0)
    assert len(validation) == 60
    assert sorted(listed(training) + listed(validation)) == sorted(listed(pairs))
    assert not set(training.sources) & set(validation.sources)
    assert min(map(len, validation.sources)) < 50 < 150 < max(map(len, validation.sources))
    assert split_pairs(pairs, 60, seed=0)[1] == validation != split_pairs(pairs, 60, seed=1)[1]
    assert len(split_pairs(pairs, 10_000, seed=0)[0]) == 3


def test_real_pairs(shared):
    lines = (shared / "data/cmn.txt").read_text(encoding="utf-8").removesuffix("\n").split("\n")
    expected = [tuple(cell.strip() for cell in line.split("\t")[:2]) for line in lines]
    assert listed(read_pairs(shared / "data/cmn.txt")) == expected
    pairs = read_aligned(*(shared / f"data/multi30k/train.{side}.gz" for side in ("de", "en")))
    assert len(pairs) == 29_000 and "\t" in pairs.sources[7365]
