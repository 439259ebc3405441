"""What a user's files hold: text, pairs, conversations or preference records."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.conversations import Dialogues, as_documents, read_conversations
from glassformer.text.corpus import Piece, read_corpus
from glassformer.text.files import JSON_SUFFIXES, TABLE_SUFFIXES, has_suffix
from glassformer.text.messages import Conversation
from glassformer.text.pairs import Pairs, read_pairs
from glassformer.text.parts import Part, Source
from glassformer.text.records import text_size
from glassformer.text.shapes import fields_in, is_header, is_more_than_a_pair, shape_of

_N_PEEKED = 20  # records
_N_SEARCHED = 10_000  # records; beyond them, a reader of pairs counts what it does not read
_RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".xlsx", ".xls", ".ods")
_HEADER = re.compile(r'[\w"]*+(?:[,;\t][\w"]++)++')
_LINE_BREAKS = re.compile("\n+")


def read_files(
    paths: Sequence[Path],
    encoding: str | None,
    field: str | None,
    account: Account,
    end_tokens: Sequence[str] = (),
) -> Iterator[Piece] | Dialogues:
    """Text is streamed, so `account` is complete only once it has been used up."""
    sources = [Source(path, encoding) for path in paths]
    chats = [[] if field else _choose_parts(source) for source in sources]
    if not any(chats):
        return read_corpus(sources, encoding, field, account, end_tokens)
    if not all(chats):
        chat, other = next(filter(None, chats))[0].name, paths[chats.index([])]
        raise UserError(
            "{chat} holds conversations but {other} does not. Train on one kind at a time.",
            chat=chat,
            other=other,
        )
    found = read_conversations([part for parts in chats for part in parts], account)
    for source in sources:
        source.report(account)
    return found


def read_pairs_file(
    path: Path,
    columns: str | None,
    encoding: str | None,
    account: Account,
    like: Pairs | None = None,
    keep_lines: bool = False,
) -> Pairs | Dialogues:
    """Conversations, if any record says more than two columns could. Otherwise pairs."""
    source = Source(path, encoding)
    if not columns and any(map(_says_more_than_pairs, source.parts)):
        if not (parts := _choose_parts(source)):
            raise UserError(
                "{path} is mostly running text. Give it as FILE, without --pairs.", path=path
            )
        found = read_conversations(parts, account)
        source.report(account)
        return found
    return read_pairs(source, columns, encoding, account, like=like, keep_lines=keep_lines)


def is_plain(conversation: Conversation) -> bool:
    """One question and its answer, and nothing else."""
    messages = conversation.messages
    return (
        [message["role"] for message in messages] == ["user", "assistant"]
        and all(len(message) == 2 for message in messages)
        and not conversation.variables
    )


def as_pairs(conversations: Sequence[Conversation], account: Account, keep_lines: bool) -> Pairs:
    """Each answer is a target, and all that was said before it is its source."""
    sources, targets, dropped = [], [], Counter[str]()
    for conversation in conversations:
        said = [message["content"].strip() for message in conversation.messages]
        if not keep_lines:
            said = [_LINE_BREAKS.sub(" ", text) for text in said]
        n_used = 0
        for index in conversation.answers:
            if said[index] and (source := " ".join(filter(None, said[:index]))):
                sources.append(source)
                targets.append(said[index])
                n_used = index + 1
        dropped[Phrase("messages that lead to no answer in words")] += sum(map(bool, said[n_used:]))
        unused = [*conversation.variables, *(name for x in conversation.messages for name in x)]
        dropped.update(
            Phrase("the field {name!r}, for which a pair has no place", name=name)
            for name in unused
            if name not in ("role", "content")
        )
    account.note(Phrase("Each answer is a target, and all that was said before it is its source."))
    if not keep_lines:
        account.note(Phrase("Any line breaks become spaces."))
    account.left_out.update(+dropped)
    return Pairs(sources, targets)


def _choose_parts(source: Source) -> list[Part]:
    """The parts to read as conversations; none if it is text. The other kind is skipped."""
    kinds = {part: _kind_of(part) for part in source.parts}
    chats = [part for part, kind in kinds.items() if kind == "conversations"]
    others = [part for part, kind in kinds.items() if kind != "conversations"]
    if chats and others and not _hold_more(chats, others):
        if len(chats) >= len(others):
            raise UserError(
                "{path} holds conversations, such as {chat}, and more text of other kinds, such "
                "as {other}. Name the files of one kind.",
                path=source.path,
                chat=chats[0].name,
                other=others[0].name,
            )
        for part in chats:
            source.skip(part, Phrase("conversations among text"))
        chats = []
    for part in others:
        if chats:
            source.skip(part, Phrase("not conversations"))
        elif kinds[part] == "documents":
            part.convert = as_documents
    return chats


def _kind_of(part: Part) -> Literal["conversations", "documents", "other"]:
    """The "documents" are running text in the shape of conversations."""
    records = [record for record in _peek(part) if _is_dialogue(record, part)]
    if not records:
        return "other"
    converted = zip(records, as_documents(records), strict=True)
    return "conversations" if any(old is new for old, new in converted) else "documents"


def _is_dialogue(record: Any, part: Part) -> bool:
    shape = shape_of(fields_in(record))
    return shape is not None and not (part.in_folder and shape == "prompt only")


def _peek(part: Part) -> list[Any]:
    if not part.in_folder:
        content = part.open()
        if content.is_text and _HEADER.fullmatch(line := content.first_line.lower()):
            content.is_text = not is_header(re.findall(r"\w+", line))  # a pipe has no suffix
        return part.peek(_N_PEEKED)
    if not has_suffix(part.name, _RECORD_SUFFIXES):  # opening each text twice would be slow
        return []
    # Conversations that are damaged after their first record must not pass for a stray file.
    for n_records in (_N_PEEKED, 1):
        with suppress(UserError):
            return part.peek(n_records)
    return []


def _says_more_than_pairs(part: Part) -> bool:
    first = _peek(part)
    if any(map(is_more_than_a_pair, first)):
        return True
    # Only the last of many questions may have a system message, or a label that is false.
    may_differ = any(shape_of(fields_in(record)) for record in first)
    return may_differ and any(map(is_more_than_a_pair, part.peek(_N_SEARCHED)))


def _hold_more(first: list[Part], second: list[Part]) -> bool:
    """Whether the first parts have at least as much text. Reads no more than the lesser has."""
    streams, totals = (_sizes(first), _sizes(second)), [0, 0]
    while True:
        behind = int(totals[1] <= totals[0])
        if (size := next(streams[behind], None)) is None:
            return behind == 1
        totals[behind] += size


def _sizes(parts: list[Part]) -> Iterator[int]:
    for part in parts:
        with suppress(UserError):  # a binary file has no text
            yield from map(text_size, part.read(Account()))
