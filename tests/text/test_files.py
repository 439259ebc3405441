import gzip

import pytest

from glassformer.errors import UserError
from glassformer.text import archives
from glassformer.text.files import group_lines, read_chunks, read_text

GERMAN = (
    "Die Bäume blühen früh, und über die Straße läuft ein müder Hund.\n„Schön“, sagt sie.\n" * 9
)
CHINESE = "春天来了，树上的花都开了。\n一只小狗跑过马路，孩子们在公园里放风筝。\n" * 9


def saved(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return tmp_path / "file"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (GERMAN, "cp1252"),
        (GERMAN, "utf-8-sig"),
        (GERMAN, "utf-16-be"),
        (CHINESE, "utf-8"),
        (CHINESE, "utf-16"),
        (CHINESE, "gb18030"),
    ],
    ids=lambda value: value[:9],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, text, encoding, line_end, pack):
    path = saved(tmp_path, pack(text.replace("\n", line_end).encode(encoding)))
    assert read_text(path) == text


@pytest.mark.parametrize("block", [2, 3, 5, 7])
def test_a_character_or_a_line_end_may_straddle_blocks(tmp_path, monkeypatch, block):
    monkeypatch.setattr(archives, "BLOCK_BYTES", block)
    monkeypatch.setattr(archives, "SAMPLE_BYTES", 100)
    assert read_text(saved(tmp_path, CHINESE.replace("\n", "\r\n").encode("utf-8-sig"))) == CHINESE


def test_a_named_encoding_wins_and_still_loses_the_bom(tmp_path):
    assert read_text(saved(tmp_path, "é".encode()), "latin-1") == "Ã©"
    assert read_text(saved(tmp_path, "é".encode("utf-8-sig")), "UTF8") == "é"
    for name in ("utf-9", "zip"):
        with pytest.raises(UserError, match="Unknown encoding"):
            read_text(saved(tmp_path, b"a"), name)


def test_only_real_line_ends_split(tmp_path):
    lines = ["a\u2028b\u2029c", "d\x85e\x0cf\x0bg", "stray\rreturn", "", "last"]
    groups = group_lines(read_chunks(saved(tmp_path, "\r\n".join(lines).encode())), "file")
    assert [line for group in groups for line in group] == lines


def test_bytes_that_go_wrong_after_the_sample_are_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "SAMPLE_BYTES", 100)
    assert read_text(saved(tmp_path, ("plain\n" * 50 + "é").encode())).endswith("é")
    with pytest.raises(UserError, match=r"Line 51 of .* not valid utf-8.*--encoding"):
        read_text(saved(tmp_path, b"plain\n" * 50 + b"caf\xe9\n"))


@pytest.mark.parametrize("text", [GERMAN, CHINESE], ids=["German", "Chinese"])
def test_one_bad_byte_does_not_garble_a_utf8_file(tmp_path, text):
    with pytest.raises(UserError, match=r"Line 19 of .* not valid utf-8"):
        read_text(saved(tmp_path, text.encode() + b"caf\xe9\n"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not text.*image/png"),
        (gzip.compress(GERMAN.encode())[:-20], "damaged gzip"),
    ],
    ids=range(5),
)
def test_what_holds_no_text_is_refused(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        read_text(saved(tmp_path, data))


def test_an_endless_line_is_refused():
    with pytest.raises(UserError, match="Line 1 of file has over"):
        list(group_lines(iter(lambda: "x" * 100_000, None), "file"))
