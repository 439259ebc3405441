"""JSON text -> values. The `json` module parses what can be cut to size, and ijson the rest."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from glassformer.errors import UserError
from glassformer.text.files import MAX_RECORD, end_at, take, too_long

MAX_WHOLE_LIST = 1 << 21  # characters; a longer list is streamed
MAX_DEPTH = 1_000

_SLICE = 1 << 16
_TOO_DEEP = "It is nested too deeply"
_SPACE = re.compile(r"[\s\ufeff]*")
_FIRST_RECORD = re.compile(r'\s*+\[?\s*?(?=[{\[]\s*")')
_LIST_OF_RECORDS = re.compile(r"\s*+\[(?: *\n|\s*[\[{])")
_LIST_OF_MESSAGES = re.compile(r'\s*+(?=\[\s*\{\s*"(?:role|content|from|value)")')
_LIST_ON_ONE_LINE = re.compile(r"\s*+\[[^\n]*+\Z")
_RECORD_OPENING = re.compile(r'\s*+\[\s*+(\{\s*+"[^"]*+")')
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]|[^][{}",:\s]++')
_CONTROLS = bytes(range(32))
_CONTROL = re.compile(rb"[\0-\x1f]")
_HALF_CHARACTER = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|[c-fC-F]..(?<!\\u[dD][89abAB]..\\u....))"
)
_HALF_MARK = "\ufdd0\ufdef"  # code points that Unicode sets aside for a program's own use


def object_of(items: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """The last of two equal keys wins, as is usual. The other is kept too, as "key (2)"."""
    found = dict(items)
    if len(found) < len(items):
        counts: dict[str, int] = {}
        for key, value in reversed(items):
            name = key
            while key in counts and name in found:
                counts[key] += 1
                name = f"{key} ({counts[key]})"
            counts.setdefault(key, 1)
            found[name] = value
    return found


# Without `strict`, a raw tab inside a string is text.
_decode = json.JSONDecoder(strict=False, object_pairs_hook=object_of).raw_decode


def opens_with_record(text: str) -> bool:
    if not (start := _FIRST_RECORD.match(text)):
        return False
    try:
        _decode(text, start.end())
    except (ValueError, RecursionError):
        return False
    return True


def read_values(chunks: Iterable[str], name: str) -> tuple[Iterator[Any], bool]:
    """The values in a file, and whether they are the items of a list that is the whole file."""
    chunks = iter(chunks)
    head, is_whole = take(chunks, MAX_WHOLE_LIST)
    if _opens_with_messages(head):
        return _parse_lines(chain([head], chunks), name), True
    if not (_LIST_OF_RECORDS.match(head) or (not is_whole and _LIST_ON_ONE_LINE.match(head))):
        return _parse_lines(chain([head], chunks), name), False
    if not is_whole:
        return _parse_long_list(head, chunks, name), True
    values = _parse_whole(head, name, 0)
    return chain.from_iterable(x if isinstance(x, list) else [x] for x in values), True


def _opens_with_messages(text: str) -> bool:
    """A list of messages is one record, a conversation, and a file may have one on each line."""
    if not (start := _LIST_OF_MESSAGES.match(text)):
        return False
    try:
        items, _ = _decode(text, start.end())
    except (ValueError, RecursionError):
        return False
    roles = [x.get("role", x.get("from")) for x in items if isinstance(x, dict)]
    return None not in roles and any(role in ("user", "human") for role in roles)


def _parse_long_list(text: str, chunks: Iterator[str], name: str) -> Iterator[Any]:
    """As shorter lists, each cut before a record that opens as the first does. That is quicker.

    A cut inside a record leaves no valid list, and then ijson takes over.
    """
    n_lines = 0
    opening = _RECORD_OPENING.match(text)
    while opening and (before := text[: text.rfind(opening[1])].rstrip()).endswith(","):
        try:
            records, end = _decode(before[:-1] + "]")
        except (ValueError, RecursionError):
            break
        if end < len(before):
            break
        yield from records
        n_lines += before.count("\n")
        text = "[" + text[len(before) :] + take(chunks, MAX_WHOLE_LIST // 4)[0]
    yield from _stream(chain([text], chunks), name, n_lines, open_lists=True)


def _parse_lines(chunks: Iterator[str], name: str) -> Iterator[Any]:
    """JSON Lines, until a line is not one whole value."""
    n_lines, batches = 0, end_at("\n", chunks, name)
    for batch in batches:
        lines = batch.split("\n")
        for index, line in enumerate(lines):
            if line := line.strip(" \t\r\ufeff"):
                try:
                    value, end = _decode(line)
                except (ValueError, RecursionError):
                    end = 0
                if end < len(line):
                    rest = chain(["\n".join(lines[index:])], batches)
                    yield from _parse_rest(rest, name, n_lines + index)
                    return
                yield value
        n_lines += len(lines) - 1


def _parse_rest(chunks: Iterator[str], name: str, n_lines: int) -> Iterator[Any]:
    text, is_whole = take(chunks, MAX_RECORD)
    if is_whole:
        return _parse_whole(text, name, n_lines)
    next(_parse_whole(text, name, n_lines, is_cut=True), None)  # finds a huge record quickly
    return _stream(chain([text], chunks), name, n_lines, open_lists=False)


def _parse_whole(text: str, name: str, n_lines: int, is_cut: bool = False) -> Iterator[Any]:
    at = 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = _decode(text, at)
        except json.JSONDecodeError as error:
            if is_cut and (error.pos == len(text) or error.msg.startswith("Unterminated")):
                raise too_long(name) from None
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise _invalid(name, n_lines + error.lineno, cause) from error
        except (RecursionError, ValueError) as error:
            cause = "A number is too long" if isinstance(error, ValueError) else _TOO_DEEP
            raise _invalid(name, n_lines + text.count("\n", 0, at) + 1, cause) from None
        yield value


def _stream(chunks: Iterator[str], name: str, n_lines: int, open_lists: bool) -> Iterator[Any]:
    """Values from ijson's events, in memory that the longest of them bounds."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    builder = _Builder(open_lists)
    slices = (x[at : at + _SLICE] for x in chunks for at in range(0, len(x), _SLICE))
    batches = end_at(",[{", slices, name)  # these cut no escape and no NaN in two
    n_unfinished, size, in_string, is_last = 0, 0, False, False
    while not is_last:
        text, is_last = take(batches, size)
        data, ends_in_string = _make_strict(text, in_string)
        try:
            if data:
                parser.send(data)
            if is_last:
                parser.close()
            values = builder.add(events, has_halves=_HALF_MARK.encode() in data)
        except (ijson.JSONError, ValueError, ArithmeticError, SystemError) as error:
            line = n_lines + _line_of_token('"' * in_string + text, len(events))
            raise _invalid(name, line, _cause_of(error)) from error
        except RecursionError:
            raise _invalid(name, n_lines + 1, _TOO_DEEP) from None
        n_lines, in_string = n_lines + text.count("\n"), ends_in_string
        n_unfinished = 0 if values else n_unfinished + len(text)
        if n_unfinished > MAX_RECORD:
            raise too_long(name)
        # The parser rereads a string that it has not finished, so the batches grow with it.
        size = 0 if events else min(2 * len(text), MAX_RECORD - n_unfinished)
        events.clear()
        yield from values


def _make_strict(text: str, in_string: bool) -> tuple[bytes, bool]:
    """Respell what the `json` module reads and ijson refuses or garbles.

    Also says whether the text ends inside a string.
    """
    data = text.encode(errors="surrogatepass")
    if b"\\" in data:  # after this, every quote opens or closes a string
        data = data.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022")
        data = _HALF_CHARACTER.sub(_HALF_MARK.encode(), data)
    pieces = data.split(b'"')
    strings, syntax = slice(not in_string, None, 2), slice(in_string, None, 2)
    inside, outside = b'"'.join(pieces[strings]), b'"'.join(pieces[syntax])
    if len(inside.translate(None, _CONTROLS)) < len(inside):
        pieces[strings] = _CONTROL.sub(lambda x: b"\\u%04x" % ord(x[0]), inside).split(b'"')
        data = b'"'.join(pieces)
    if b"N" in outside or b"I" in outside:
        pieces[syntax] = re.sub(rb"NaN|-?Infinity", b"null", outside).split(b'"')
        data = b'"'.join(pieces)
    return data, in_string == (len(pieces) % 2 == 1)


class _Builder:
    """Events -> values. The builder in ijson loses repeated keys, and is quadratic in depth."""

    def __init__(self, open_lists: bool) -> None:
        self.open_lists, self.has_halves = open_lists, False
        self.stack: list[list[Any]] = [[]]  # an open object is its keys and values in turn
        self.in_opened_list = False

    def add(self, events: list[tuple[str, Any]], has_halves: bool) -> list[Any]:
        """The values that these events finish."""
        self.has_halves |= has_halves  # its string may end in a later batch
        if self.has_halves:
            events = [(kind, _restore_halves(value)) for kind, value in events]
        stack = self.stack
        top = stack[-1]
        for kind, value in events:
            if value is not None or kind == "null":
                top.append(float(value) if type(value) is Decimal else value)
            elif kind == "end_map":
                turns, top = iter(stack.pop()), stack[-1]
                top.append(object_of([*zip(turns, turns)]))  # noqa: B905 (`strict` slows it)
            elif kind == "end_array":
                if len(stack) > 1:
                    items, top = stack.pop(), stack[-1]
                    top.append(items)
                else:
                    self.in_opened_list = False
            elif kind == "start_array" and self._opens_outer_list():
                self.in_opened_list = True
            else:
                stack.append(top := [])
                if len(stack) > MAX_DEPTH:
                    raise RecursionError
        finished, stack[0] = stack[0], []
        return finished

    def _opens_outer_list(self) -> bool:
        return self.open_lists and len(self.stack) == 1 and not self.in_opened_list


def _restore_halves(value: Any) -> Any:
    return value.replace(_HALF_MARK, "\ud800") if isinstance(value, str) else value


def _line_of_token(text: str, index: int) -> int:
    """ijson's errors give no position, but it has sent one event for each token before them."""
    token = next(islice(_TOKEN.finditer(text), index, None), None)
    return text.count("\n", 0, token.start() if token else len(text)) + 1


def _cause_of(error: Exception) -> str:
    found = re.search(r"error: ([^\n\\]*[^\n\\.])", str(error))
    return found[1][0].upper() + found[1][1:] if found else "A number is too long"


def _invalid(name: str, line: int, cause: str) -> UserError:
    return UserError(
        "Line {line:,} of {name} is not valid JSON. {cause}.", line=line, name=name, cause=cause
    )
