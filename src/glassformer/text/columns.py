"""What the columns of a table mean: which row names them, and which two hold the pairs."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from glassformer.errors import UserError, unknown_name
from glassformer.phrases import Joined, Phrase


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SOURCES = _words("source src input question prompt original from 原文 源语言 源文本 输入 问题")
TARGETS = _words(
    "target tgt trg output answer response completion translation translated to "
    "译文 翻译 目标语言 目标文本 输出 答案"
)
_LANGUAGE_NAMES = (
    "en eng english englisch 英文 英语, de deu ger german deutsch 德文 德语, "
    "fr fra fre french français 法文 法语, es spa spanish español 西班牙语, "
    "zh zho cmn cn chinese mandarin 中文 汉语, ja jp jpn japanese 日文 日语 日本語, "
    "ko kor korean 韩语, ru rus russian 俄语, it ita italian, pt por portuguese, nl nld dutch, "
    "ar ara arabic, hin hindi, vi vie vietnamese, tr tur turkish, pl pol polish, cs ces czech, "
    "ro ron romanian, sv swe swedish, uk ukr ukrainian"
)
_CODES = {name: names[0] for names in map(str.split, _LANGUAGE_NAMES.split(",")) for name in names}
LANGUAGES = frozenset(_CODES)
TEXTS = _words("text content body paragraphs article story document code")
ASIDES = _words(
    "id index no number credit credits attribution license licence author url note notes comment "
    "comments remark remarks score split tags 序号 编号 备注 来源"
)
# Columns that say whether a row is to be learned, and the values that say no.
VERDICTS = {"label": "false", "kto_tag": "false", "weight": r"false|0+(\.0*)?"}
_FILLERS = _words("text sentence sentences phrase")
_OTHERS = _words("title label weight summary instruction system chosen rejected messages")
_KNOWN = SOURCES | TARGETS | LANGUAGES | ASIDES | TEXTS | _OTHERS
_EVERYDAY = _words("no to it from number")  # these open a phrase book more often than a table

_MAX_SHOWN = 12  # columns, in a message

_NUMBER_OR_ID = re.compile(r"[\W\d_]+|[A-Za-z_#-]*+\d[\w-]*|[\da-f-]{16,}|https?://\S+", re.ASCII)
_FIGURES = re.compile(r"\d++(?:[-+*/.,: ]++\d++)++")
_LICENCE = re.compile("CC[- ]BY|CC0")
_SENTENCE_END = re.compile(r"[.!?。！？…][\"'”’»」]?$")


def is_known_header(row: Sequence[str]) -> bool:
    return len({_meaning(cell) or cell.lower() for cell in row} & _KNOWN) >= 2


def names_a_side(cell: str) -> bool:
    return _meaning(cell) in SOURCES | TARGETS | LANGUAGES


def is_text_name(cell: str) -> bool:
    return cell.lower() in TEXTS | _FILLERS


def is_id(cell: str) -> bool:
    """Also a number, a date or a link."""
    return cell.isascii() and bool(_NUMBER_OR_ID.fullmatch(cell))


def is_sentence(cell: str) -> bool:
    return bool(_SENTENCE_END.search(cell))


def stands_out(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a row is a few plain words that cannot be data like the rows below it.

    Words above sentences may be a short pair, so they count only if one of them is a name.
    """
    wordy = (len(cell.split()) > 3 or is_sentence(cell) or re.search(r"\d\d", cell) for cell in row)
    if len(below) < 2 or any(wordy):
        return False
    if 2 * sum(0 < len(other) < len(row) for other in below) > len(below):
        return True  # as data, it would have a cell too many
    traits: list[Callable[[str], object]] = [is_id]
    if any(map(_is_name, row)):
        traits += [
            is_sentence,
            lambda cell: len(cell.split()) > 3,
            lambda cell: not cell.isascii(),
            lambda cell: re.search(r"\d", cell),
        ]
    for index, name in enumerate(row):
        cells = _column(below, index)
        if any(not trait(name) and _share(cells, trait) >= 0.9 for trait in traits):
            return True
        labels = set(cells)
        are_words = not any(is_sentence(label) or len(label.split()) > 2 for label in labels)
        if name and name not in labels and 0 < 5 * len(labels) <= len(cells) and are_words:
            return True
    return False


def split_names(columns: str) -> list[str]:
    return [word.strip().lower() for word in re.split("[,，]", columns)]


def match_columns(names: Sequence[str], header: Sequence[str]) -> list[int] | None:
    """Where a header has each of these names, in any spelling. None if it lacks one."""
    for sense in (str.lower, _sense):
        senses = list(map(sense, header))
        found = [senses.index(x) for x in map(sense, names) if x and senses.count(x) == 1]
        if len(set(found)) == len(names):
            return found
    return None


def names_conflict(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether two sources and targets, by their names, are turned round or in other languages."""
    a, b = list(map(_sense, ours)), list(map(_sense, theirs))
    is_turned = any(x and x == y for x, y in zip(a, b[::-1], strict=True))
    differ = any(x != y and {x, y} <= LANGUAGES for x, y in zip(a, b, strict=True))
    return differ or (is_turned and a != b)


def parse_columns(columns: str, header: Sequence[str], width: int) -> tuple[int, int]:
    """Names or numbers, as in "de,en" or "2,1" -> the indexes of source and target."""
    wanted = split_names(columns)
    if len(wanted) != 2:
        raise UserError(
            "--columns takes a source and a target, as in 2,1, not {columns!r}.", columns=columns
        )
    numbers = {str(index + 1): index for index in range(width)}
    names = {name.lower(): index for index, name in enumerate(header) if name}
    known = {name.rpartition(".")[2]: index for name, index in names.items()} | names | numbers
    if not known.keys() >= set(wanted) and (found := match_columns(wanted, header)):
        return found[0], found[1]
    for word in wanted:
        if word not in known:
            raise unknown_name(Phrase("column"), word, [*names, *numbers][:20])
    source, target = (known[word] for word in wanted)
    if source == target:
        raise UserError("--columns {columns} names one column twice. Name two.", columns=columns)
    return source, target


def guess_columns(
    rows: Sequence[Sequence[str]], header: Sequence[str], width: int, name: str
) -> tuple[int, int]:
    """The source and the target: by their names, or as the only two columns of sentences."""
    cells = {index: column for index in range(width) if (column := _column(rows, index))}
    cells = {
        index: column for index, column in cells.items() if _share(column, _LICENCE.match) < 0.9
    }
    meanings = {index: _meaning(header[index]) for index in cells if index < len(header)}

    def named(words: frozenset[str]) -> list[int]:
        return [index for index, meaning in meanings.items() if meaning in words]

    def role(index: int) -> int:
        return (index in named(TARGETS)) - (index in named(SOURCES))

    unnamed_or_text = {index: cells[index] for index in cells if index not in named(ASIDES)}
    sentences = _sentence_columns(unnamed_or_text)
    choices = [list(cells), named(LANGUAGES), list(unnamed_or_text), sentences]
    # An instruction is part of its record's source, so "input" alone would be a misreading.
    if len(named(SOURCES)) == len(named(TARGETS)) == 1 and "instruction" not in meanings.values():
        (source,), (target,) = named(SOURCES), named(TARGETS)
        # Beside a third column of sentences, "source" may say where they were found.
        may_cite = meanings[source] == "source" and (source > target or source not in sentences)
        choices = [] if may_cite and set(sentences) - {source, target} else [[source, target]]
    for choice in choices:
        if len(choice) == 2:
            source, target = sorted(choice, key=role)
            return source, target
    if len(cells) < 2:
        raise UserError(
            "{name} needs two columns or fields of text: a source and a target.", name=name
        )
    names = {index: header[index] if index in meanings else cells[index][0] for index in cells}
    raise unclear_columns(names, name, named(LANGUAGES), sentences)


def unclear_columns(names: dict[int, str], name: str, *likely: Sequence[int]) -> UserError:
    """Its example comes from the first `likely` columns that make a pair, since people copy it."""
    source, target, *_ = next((columns for columns in likely if len(columns) > 1), (0, 1))
    shown = [f"{index + 1} ({names[index][:30]!r})" for index in list(names)[:_MAX_SHOWN]]
    if len(names) > _MAX_SHOWN:
        shown.append(Phrase("and {n:,} more", n=len(names) - _MAX_SHOWN))
    return UserError(
        "It is not clear which columns of {name} are the source and the target: {names}. Choose "
        "two, as in --columns {source},{target}.",
        name=name,
        names=Joined(", ", shown),
        source=source + 1,
        target=target + 1,
    )


def _meaning(name: str) -> str:
    """A name without its dressing: "Source Text", "translation.de", "zh-CN" -> source, de, zh."""
    name = re.sub(r"\s*[(（].{0,40}[)）]$|^.*\.(?=\w)", "", name.lower()[:100])
    words = [word for word in re.split(r"[\s_-]+", name) if word not in _FILLERS]
    regional = re.fullmatch(r"[a-z]{2}[_-][a-z]{2,4}", name)
    return words[0] if words and regional else " ".join(words)


def _sense(name: str) -> str:
    """One word for all the names of a language."""
    meaning = _meaning(name)
    return _CODES.get(meaning, meaning)


def _is_name(cell: str) -> bool:
    is_known = (_meaning(cell) or cell.lower()) in _KNOWN and cell.lower() not in _EVERYDAY
    is_coined = bool(re.fullmatch(r"\w+_\w+|[A-Za-z]+ ?\d", cell))
    return is_known or is_coined or is_text_name(cell) or _describes_a_side(cell)


def _describes_a_side(cell: str) -> bool:
    """As "Original English sentence" does. Short words such as "de" and "to" are no evidence."""
    words = {word for word in re.findall(r"\w{4,}", cell.lower()) if word not in _EVERYDAY}
    return bool(words & LANGUAGES and words & (SOURCES | TARGETS | _FILLERS))


def _sentence_columns(cells: dict[int, list[str]]) -> list[int]:
    """Those that are no asides, and not mostly empty as notes are."""
    found: list[int] = []
    fullest = max(map(len, cells.values()), default=0)
    for index, column in cells.items():
        if len(found) < 2 and _share(column, _FIGURES.fullmatch) >= 0.9:
            return []  # dates or sums may be one side of the task, and the later text a note
        if 2 * len(column) > fullest and not _is_aside(column):
            found.append(index)
    return found


def _is_aside(cells: list[str]) -> bool:
    """Numbers, links, labels that repeat, and credits that all open alike."""
    if _share(cells, is_id) >= 0.9:
        return True
    openings = Counter(cell[:12] for cell in cells)
    return len(cells) > 1 and len(openings) <= max(1, len(cells) // 20)


def _column(rows: Sequence[Sequence[str]], index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row) and row[index]]


def _share(cells: list[str], trait: Callable[[str], object]) -> float:
    return sum(bool(trait(cell)) for cell in cells) / max(1, len(cells))
