"""A user's file as a stream of text, whatever its compression, encoding and line ends."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from itertools import chain
from pathlib import Path

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.archives import SAMPLE_BYTES, File, NotText, is_hidden

MAX_LINE = 1 << 20  # characters, where a file is read line by line
MAX_RECORD = 1 << 26  # characters in a record or a row
MAX_WHOLE = 1 << 29  # characters, where a file is held in memory
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")

# chardet's confidence is often under 0.2 when it is right, but then no other reading comes close.
_NEAR_TIE = 0.9
_PACKED_SUFFIX = re.compile(r"\.(gz|xz|bz2|zstd?|zip)$")
_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]*encoding=.([\w-]+)[^>]*>\s*<(!DOCTYPE )?tmx")

Notify = Callable[[str], None]


class Empty(UserError):
    """A file with nothing but spaces."""


def has_suffix(path: Path | str, suffixes: tuple[str, ...]) -> bool:
    return _PACKED_SUFFIX.sub("", str(path).lower()).endswith(suffixes)


def read_chunks(
    path: Path, encoding: str | None = None, note: Notify | None = None
) -> Iterator[str]:
    """The text of a file, a part at a time. `note` hears of an encoding that is only a guess."""
    yield from decode(_only_text(File.open(path)), encoding, note)


def decode_stream(
    stream: BufferedReader, name: str, encoding: str | None = None, note: Notify | None = None
) -> Iterator[str]:
    """As `read_chunks`, for a stream that stays open."""
    yield from decode(_only_text(File(stream, name, borrowed=True)), encoding, note)


def read_text(path: Path, encoding: str | None = None, note: Notify | None = None) -> str:
    return join_text(read_chunks(path, encoding, note), str(path))


def join_text(chunks: Iterable[str], name: str) -> str:
    """The whole of a file, which must not be empty."""
    parts = list(limit_size(chunks, name))
    if not any(part.strip() for part in parts):
        raise Empty("{name} is empty.", name=name)
    return "".join(parts)


def limit_size(chunks: Iterable[str], name: str) -> Iterator[str]:
    size = 0
    for chunk in chunks:
        if (size := size + len(chunk)) > MAX_WHOLE:
            raise too_large(name)
        yield chunk


def too_large(name: str) -> UserError:
    return UserError(
        "{name} has over {limit:,} characters. Use a part of it.", name=name, limit=MAX_WHOLE
    )


def too_long(name: str) -> UserError:
    return UserError(
        f"{name} has a record of over {MAX_RECORD:,} characters. "
        "Save it as JSON Lines with shorter records, or as plain text."
    )


def take(chunks: Iterator[str], size: int) -> tuple[str, bool]:
    """Text until there is more than `size`, and whether that is all."""
    parts = []
    for chunk in chunks:
        parts.append(chunk)
        if (size := size - len(chunk)) < 0:
            break
    return "".join(parts), size >= 0


def end_at(marks: str, chunks: Iterable[str], name: str) -> Iterator[str]:
    """The same text, in chunks that all but the last end with one of `marks`."""
    held: list[str] = []
    size = 0
    for chunk in chunks:
        end = max(map(chunk.rfind, marks)) + 1
        if size + (0 if end else len(chunk)) > MAX_RECORD:
            raise too_long(name)
        if end:
            yield "".join([*held, chunk[:end]])
            held, size = [], 0
        held.append(chunk[end:])
        size += len(chunk) - end
    if size:
        yield "".join(held)


def group_lines(chunks: Iterable[str], name: str) -> Iterator[list[str]]:
    """Lines without their ends, in groups that were ready together. Only "\\n" ends a line."""
    unfinished, n_lines = "", 0
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split("\n")
        if len(lines[0] if lines else unfinished) > MAX_LINE:
            raise UserError(
                "Line {line:,} of {name} has over {limit:,} characters. Put one sentence or "
                "paragraph on each line.",
                line=n_lines + 1,
                name=name,
                limit=MAX_LINE,
            )
        if lines:
            n_lines += len(lines)
            yield lines
    if unfinished:
        yield [unfinished]


def decode(file: File, encoding: str | None = None, note: Notify | None = None) -> Iterator[str]:
    """Text with "\\n" for line ends and no BOM. What a pipe has delivered is never held back."""
    if not file.sample:
        return
    if not encoding and (declared := _DECLARED_ENCODING.match(file.sample)):
        # A memory that is saved again in UTF-8 keeps its old declaration.
        is_stale = declared[1].lower().startswith(b"utf") or _is_utf8(file.sample)
        encoding = None if is_stale else declared[1].decode()
    if not encoding:
        encoding = _detect_encoding(file.sample, file.name)
        if note and not encoding.startswith("utf"):
            # Any bytes are some text in a legacy encoding, and only a reader can tell a wrong one.
            reading = f"{encoding}: {_excerpt(file.sample, encoding)!r}"
            note(
                Phrase(
                    "{name} is read as {reading}. If that looks wrong, give its --encoding.",
                    name=file.name,
                    reading=reading,
                )
            )
    chunks = _decode(file.blocks(), file.name, encoding)
    opening = next(chunks, "").removeprefix("\ufeff")
    # A lone CR ends lines in files from old Macs. Among other line ends it is a stray character.
    line_end = "\r" if "\n" not in opening and "\r" in opening[:-1] else "\r\n"
    held = ""
    for chunk in chain([opening], chunks):
        chunk = held + chunk
        held = "\r" if chunk.endswith("\r") else ""  # its LF may open the next chunk
        if text := chunk.removesuffix(held).replace("\r\n", "\n").replace(line_end, "\n"):
            yield text
    if held:
        yield "\n"


def refuse_binary(file: File) -> None:
    """Naming an encoding does not make the pictures in a folder text."""
    if file.sample:
        _rank_encodings(file.sample, file.name)


def _only_text(file: File) -> File:
    if file.format == "zip":
        members = [name for name in file.members() if not is_hidden(name)]
        if len(members) != 1:
            raise UserError(
                "{name} holds {n:,} files, and one is needed here. Unpack it, and name the file.",
                name=file.name,
                n=len(members),
            )
        file = file.open_member(members[0])
    if file.format:
        raise NotText(
            "{name} is not lines of text, but in the {format} format. Save the lines as plain "
            "text, or give a table of pairs with --pairs.",
            name=file.name,
            format=file.format,
        )
    return file


def _rank_encodings(sample: bytes, name: str) -> list[str]:
    """The likeliest encoding, and after it those that are nearly as likely."""
    import chardet

    best, *others = chardet.detect_all(
        sample,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=SAMPLE_BYTES - 1,  # a full sample then counts as cut, perhaps inside a character
        compat_names=False,
    )
    if best["encoding"] is None:
        raise NotText(
            "{name} is not text: it looks like {kind}. Save it as plain text, CSV or JSON; if it "
            "is text, name its --encoding.",
            name=name,
            kind=best["mime_type"],
        )
    close = [x for x in others if x["confidence"] >= _NEAR_TIE * best["confidence"]]
    return [x["encoding"] for x in (best, *close) if x["encoding"]]


def _detect_encoding(sample: bytes, name: str) -> str:
    best, *rivals = _rank_encodings(sample, name)
    if best in ("ascii", "utf-8") or _is_utf8(sample):
        return "utf-8"
    if best.startswith("utf"):
        return best
    text = sample.decode(best, "replace")
    if text == sample.decode("cp1252", "replace"):  # the commonest by far, so it wins a tie
        return best
    # A few odd bytes among plain English say nothing of a language, whatever their score.
    if len(text) == len(sample) and len(set(sample.translate(None, bytes(range(128))))) <= 2:
        rivals.insert(0, "cp1252")
    for rival in rivals:
        if (other := sample.decode(rival, "replace")) != text:
            at = next(
                (n for n, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text)
            )
            raise UserError(
                "The encoding of {name} is not clear: it has {text!r} as {best}, and {other!r} as "
                "{rival}. Name the right one with --encoding.",
                name=name,
                text=_around(text, at),
                best=best,
                other=_around(other, at),
                rival=rival,
            )
    return best


def _excerpt(sample: bytes, encoding: str) -> str:
    text = sample.decode(encoding, "ignore")
    return _around(text, found.start() if (found := re.search(r"[^\0-\x7f]", text)) else 0)


def _around(text: str, at: int) -> str:
    return " ".join(text[max(0, at - 10) : at + 20].split())


def _is_utf8(sample: bytes) -> bool:
    """Also with a few bad bytes. Reporting them is better than garbling all the good ones."""
    text = sample.decode("utf-8", "replace")
    n_bad = text.count("\ufffd")
    n_good = len(text) - len(text.encode("ascii", "ignore")) - n_bad
    return n_good >= max(1, 4 * n_bad)


def _decode(blocks: Iterable[bytes], name: str, encoding: str) -> Iterator[str]:
    try:
        "".encode(encoding)  # also refuses codecs that are not for text, such as "zip"
    except (LookupError, ValueError) as error:
        raise UserError(
            "Unknown encoding {encoding!r}. Common ones are utf-8, utf-16, cp1252 and gb18030.",
            encoding=encoding,
        ) from error
    decoder, n_lines = codecs.getincrementaldecoder(encoding)(), 0
    try:
        for block in chain(blocks, [b""]):
            if text := decoder.decode(block, final=not block):
                n_lines += text.count("\n")
                yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            n_lines += error.object[: error.start].count(b"\n")
        raise UserError(
            "Line {line:,} of {name} is not valid {encoding}. Name the file's real encoding with "
            "--encoding, or repair that line.",
            line=n_lines + 1,
            name=name,
            encoding=encoding,
        ) from error
