"""Archives, Parquet, workbooks and TMX, written by other libraries than those that read them."""

import bz2
import gzip
import io
import json
import lzma
import os
import sys
import tarfile
import zipfile
from datetime import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from glassformer.errors import UserError
from glassformer.text import archives, json_values
from glassformer.text.account import Account
from glassformer.text.corpus import read_corpus
from glassformer.text.files import decode_stream, read_text
from glassformer.text.pairs import read_aligned, read_pairs
from glassformer.text.parts import Source

PAIRS = [(f"The pear number {n} is green.", f"Die Birne Nummer {n} ist grün.") for n in range(12)]
ENGLISH, GERMAN = map(list, zip(*PAIRS, strict=True))
TSV = "".join(f"{a}\t{b}\n" for a, b in PAIRS).encode()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return out.getvalue()


def parquet(columns, **options):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out, **options)
    return out.getvalue()


def workbook(sheets, change=lambda book: None):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(out)
    return out.getvalue()


def memory(units, source="en", encoding="utf-8"):
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items())
        + "</tu>"
        for unit in units
    )
    head = f'<?xml version="1.0" encoding="{encoding}"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n'
    return f'{head}<tmx><header srclang="{source}"/><body>{body}</body></tmx>'.encode(encoding)


def tarred(data):
    out, entry = io.BytesIO(), tarfile.TarInfo("a.txt")
    entry.size = len(data)
    with tarfile.open(fileobj=out, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(data))
    return out.getvalue()


PACKERS = {
    "gzip": gzip.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "bzip2": bz2.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": lambda data: zipped({"data": data, "__MACOSX/._data": b"\0\5\x16\7"}),
}
FORMATS = {
    "TSV": b"en\tde\n" + TSV,
    "JSON": json.dumps([{"en": a, "de": b} for a, b in PAIRS]).encode(),
    "Parquet": parquet({"en": ENGLISH, "de": [text.encode() for text in GERMAN]}),
    "Excel": workbook({"Pears": [("en", "de"), *PAIRS]}),
    "TMX": memory({"de": b, "EN": a} for a, b in PAIRS),
}


@pytest.fixture
def saved(tmp_path):
    def save(data, name="file"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def listed(pairs):
    return list(zip(pairs.sources, pairs.targets, strict=True))


def documents(path, field=None, account=None):
    return [piece.text for piece in read_corpus([path], field=field, account=account)]


@pytest.mark.parametrize("packing", PACKERS)
def test_lines_are_unpacked_by_their_content(saved, packing):
    data = PACKERS[packing](TSV)
    assert read_text(saved(data)) == TSV.decode()
    assert "".join(decode_stream(io.BufferedReader(io.BytesIO(data)), "input")) == TSV.decode()
    assert len(read_aligned(saved(data), saved(data))) == len(PAIRS)
    with pytest.raises(UserError, match=f"damaged {packing} file"):
        read_text(saved(data[:-30]))


@pytest.mark.parametrize("packing", [None, *PACKERS])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_pairs_and_documents(saved, form, packing):
    path = saved(PACKERS.get(packing, bytes)(FORMATS[form]))
    pairs = read_pairs(path)
    assert listed(pairs) == PAIRS
    assert len(pairs.left_out) == (packing == "zip")  # its hidden file
    account = Account()
    assert documents(path, "de", account) == GERMAN
    assert account.left_out["the field 'en'"] == len(PAIRS)


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
@pytest.mark.parametrize("packing", [None, "zstd", "zip"])
@pytest.mark.parametrize("form", FORMATS)
def test_a_look_does_not_use_up_a_pipe(form, packing):
    reading, writing = os.pipe()
    os.write(writing, PACKERS.get(packing, bytes)(FORMATS[form]))
    os.close(writing)
    source = Source(f"/dev/fd/{reading}")
    os.close(reading)
    for n in (2, 3):
        assert [x["en"] for x in source.parts[0].peek(n)] == ([] if form == "TSV" else ENGLISH[:n])
    assert listed(read_pairs(source)) == PAIRS


def test_an_error_that_a_look_met_is_not_lost(saved):
    source = Source(saved(b'{"text": "a"}\n{"text": "b"}\n{"text": "c"}\n{"text": d}', "a.jsonl"))
    with pytest.raises(UserError, match="Line 4"):
        source.parts[0].peek()
    with pytest.raises(UserError, match="Line 4"):
        documents(source)


def test_a_zip_is_a_folder(saved, tmp_path):
    path = saved(zipped({"_about.txt": "Sentences, in pairs.\n" * 99, "deu.txt": TSV}), "a.zip")
    pairs = read_pairs(path)
    assert listed(pairs) == PAIRS
    assert pairs.left_out == {f"files in {path}, as no data (_about.txt)": 1}
    with pytest.raises(UserError, match="holds 2 files"):
        read_text(path)
    saved(zipped({"d/b": "two", "d/a": "one", "d/in.gz": gzip.compress(TSV)}), "a.zip")
    for given in (path, tmp_path):
        account = Account()
        assert documents(given, account=account) == ["one", "two"]
        assert "in.gz" in " ".join(account.left_out)


def test_tables_in_a_zip_are_joined_by_the_names_of_their_columns(saved):
    turned = "de,en\n" + "".join(f"{b},{a}\n" for a, b in PAIRS)
    members = {"a.tsv": FORMATS["TSV"], "b.csv": turned, "c.csv": "en,fr\nYes.,Oui.", "d": ""}
    pairs = read_pairs(saved(zipped(members)))
    assert listed(pairs) == PAIRS * 2 and "'c.csv'" in " ".join(pairs.left_out)
    with pytest.raises(UserError, match="have different columns"):
        read_pairs(saved(zipped(members | {"c.csv": b"en\tfr\n" + TSV})))
    aligned = {"a.en": "\n".join(ENGLISH), "a.de": "\n".join(GERMAN), "a.ids": "x\ty\n"}
    with pytest.raises(UserError, match="--source and --target"):
        read_pairs(saved(zipped(aligned)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped({"word/document.xml": "<a/>"}), "a Word document"),
        (zipped({"mimetype": "", "META-INF/container.xml": "<a/>"}), "an EPUB book"),
        (tarred(TSV), "a tar archive"),
        (gzip.compress(tarred(TSV)), "a tar archive"),
        (gzip.compress(gzip.compress(TSV)), "inside an archive"),
        (gzip.compress(zipped({"a": TSV})), "inside an archive"),
        (zipped({"a.zip": zipped({"a": TSV})}), "inside an archive"),
        (zipped({"a": TSV}, zipfile.ZIP_BZIP2), "rare compression"),
        (zipped({"a": TSV}, zipfile.ZIP_STORED).replace(b"pear", b"plum"), "damaged zip"),
        (FORMATS["Parquet"][:-9], "damaged Parquet"),
        (zipped({"xl/workbook.xml": "<"}), "damaged Excel"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "an Office file"),
        (FORMATS["TMX"][:-9], r"not valid TMX.*line 3"),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_is_refused_for_its_cause(saved, data, message):
    for read in (read_pairs, documents):
        with pytest.raises(UserError, match=message):
            read(saved(data))


def test_a_table_is_not_lines_to_translate(saved):
    with pytest.raises(UserError, match="in the Parquet format"):
        read_text(saved(FORMATS["Parquet"]))


BOMBS = {
    **{name: lambda pack=pack: pack(b"{}\n" * 2_000_000) for name, pack in PACKERS.items()},
    "bzip2": lambda: bz2.compress(b"\n" * 6_000_000),  # it is slow to pack a longer pattern
    "many members": lambda: zipped({str(n): b"a" * 900_000 for n in range(6)}),
    "one value repeated": lambda: parquet(
        {"text": pa.DictionaryArray.from_arrays([0] * 9_000, ["a" * 9_000])}, store_schema=False
    ),
    "empty rows": lambda: parquet({"text": pa.nulls(1_000_000, pa.string())}),
    "a shared string": lambda: workbook({"a": [["a" * 30_000]] * 200}),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_what_unpacks_without_end_is_refused_before_it_is_read(saved, monkeypatch, bomb):
    monkeypatch.setattr(archives, "MAX_UNPACKED", 5 << 20)
    monkeypatch.setattr(archives, "SAMPLE_BYTES", 1 << 12)
    monkeypatch.setattr(json_values, "MAX_WHOLE_LIST", 1 << 12)
    n_read = 0
    with pytest.raises(UserError, match="unpacks to over 5 MiB"):
        for part in Source(saved(BOMBS[bomb](), "a.jsonl")).parts:
            for _ in part.read(Account()):
                n_read += 1
    assert n_read < 500_000


@pytest.mark.parametrize("repeats", [False, True])
def test_a_large_file_or_a_high_ratio_alone_is_no_bomb(saved, monkeypatch, repeats):
    monkeypatch.setattr(archives, "MAX_UNPACKED", 1 << 20 if repeats else 1 << 10)
    monkeypatch.setattr(archives, "SAMPLE_BYTES", 1 << 12)
    text = "a" * 900_000 if repeats else " ".join(map(str, range(50_000)))
    assert read_text(saved(gzip.compress(text.encode()))) == text


def test_parquet_has_nested_records_and_columns_of_other_types(saved):
    columns = {
        "translation": [{"en": a, "de": b} for a, b in PAIRS],
        "label": [n != 0 for n in range(12)],
        "picture": [b"\x89PNG"] * 12,
        "time": pa.array(range(12), pa.timestamp("ns")),
    }
    pairs = read_pairs(saved(parquet(columns, row_group_size=5)))
    assert listed(pairs) == PAIRS[1:]
    assert pairs.left_out == {
        "the field 'picture', which is not plain text": 12,
        "rows that their 'label' rejects": 1,
    }


def test_sheets_with_the_same_columns_are_read_and_the_others_named(saved):
    sheets = {
        "About": [("Made for the class",)],
        "One": [("Week one",), (), ("English", "German"), *PAIRS],
        "Two": [(None, None), ("german", "english"), (7, datetime(2021, 5, 3)), (0.1 + 0.2, True)],
        "Old": [("English", "German"), *PAIRS],
        "Empty": [],
    }
    path = saved(workbook(sheets, lambda book: setattr(book["Old"], "sheet_state", "hidden")))
    pairs = read_pairs(path)
    assert listed(pairs) == [*PAIRS, ("2021-05-03", "7"), ("TRUE", "0.3")]
    assert pairs.left_out == {
        f"title rows of the sheet 'One' of {path}, from 'Week one'": 1,
        f"rows of the hidden sheet 'Old' of {path}": 13,
        f"rows of the sheet 'About' of {path}, which has other columns": 1,
    }
    path = saved(workbook({"a": [("en", "fr"), *PAIRS[1:]], "b": [("en", "de"), *PAIRS]}))
    with pytest.raises(UserError, match="different columns: 'a', 'b'"):
        read_pairs(path)
    assert listed(read_pairs(path, "en,fr")) == PAIRS[1:]


def test_a_stray_far_cell_is_refused_before_its_range_is_allocated(saved):
    path = saved(workbook({"a": PAIRS}, lambda book: book["a"].cell(1_048_576, 16_384, "x")))
    with pytest.raises(UserError, match="row 1,048,576 and column XFD"):
        read_pairs(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_a_memory_loses_its_codes_and_notes_and_says_so(saved, encoding):
    units = [
        {
            "de-DE": "Ein <bpt>&lt;b></bpt>Fell<ept>&lt;/b></ept> für £5.",
            "en-US": "A <hi>fur</hi>.",
        },
        {"en_GB": "Grey.</seg><note>Ask Ann</note><seg>", "DE-de": "Grau."},
        {"en-US": "Alone."},
    ]
    pairs = read_pairs(saved(memory(units, "en-US", encoding)))
    assert listed(pairs) == [("A fur.", "Ein Fell für £5."), ("Grey.", "Grau.")]
    assert pairs.left_out == {
        "inline formatting codes": 2,
        "<note> elements": 1,
        "no source or no target": 1,
    }


@pytest.mark.parametrize("third", ["be", "de-AT"])
def test_a_memory_of_three_languages_asks_for_two(saved, third):
    path = saved(memory({"en-GB": a, "de": b, third: b[::-1]} for a, b in PAIRS))
    with pytest.raises(UserError, match="--columns"):
        read_pairs(path)
    pairs = read_pairs(path, "en-gb,de")
    assert (listed(pairs), pairs.left_out) == (PAIRS, {f"the language {third.lower()!r}": 12})


def test_two_scripts_of_a_language_are_not_mixed(saved):
    path = saved(memory([{"en": "Pear.", "zh-CN": "梨树。"}, {"en": "Plum.", "zh-TW": "李樹。"}]))
    with pytest.raises(UserError, match="--columns"):
        read_pairs(path)
    assert listed(read_pairs(path, "en,zh-TW")) == [("Plum.", "李樹。")]


def test_entities_that_grow_without_end_are_refused(saved):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    with pytest.raises(UserError, match="not valid TMX"):
        read_pairs(
            saved(f'<!DOCTYPE tmx [<!ENTITY e0 "pear">{entities}]><tmx>&e12;</tmx>'.encode())
        )
