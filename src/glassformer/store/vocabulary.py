"""A tokenizer's files: tokenizer.json, or the older ones of GPT-2, BERT and Marian."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.files import read_bytes, read_json, to_json
from glassformer.store.locate import Location
from glassformer.text.bpe import word_splitter
from glassformer.text.sentence_pieces import UNKNOWN, SentencePieces, Splitter
from glassformer.text.tokenizer import Tokenizer

MAX_TOKENIZER_BYTES = 128 * 2**20
# Special wherever a vocabulary has them. A tokenizer.json says so itself.
_USUAL_SPECIALS = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")


def has_vocabulary(location: Location) -> bool:
    """On the Hub it is taken to, so that a lost connection is an error and not a lost tokenizer."""
    names = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
    return location.repository is not None or any(map(location.file, names))


def read_vocabulary(
    location: Location, settings: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, SentencePieces | None]:
    """`settings` is the tokenizer_config.json, if there is one."""
    pieces = None
    kind = str(settings.get("tokenizer_class") or location.values.get("model_type")).lower()
    if path := location.file("tokenizer.json"):
        with _reading(path):
            backend = tokenizers.Tokenizer.from_buffer(read_bytes(path, MAX_TOKENIZER_BYTES))
        if kind.startswith("t5") and isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
            # Some files lack this step, and would make a token of the space before <extra_id_0>.
            steps = [pre_tokenizers.WhitespaceSplit(), backend.pre_tokenizer]
            backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif (path := location.file("vocab.json")) and (merges := location.file("merges.txt")):
        with _reading(path):
            backend = _from_merges(path, merges, settings, kind)
    elif path and (pieces := _read_sentence_pieces(location, path)):
        with _reading(path):
            backend = tokenizers.Tokenizer(models.WordLevel(pieces.target.vocabulary, UNKNOWN))
            backend.decoder = decoders.Metaspace()
            _mark_specials(backend)
    elif path := location.file("vocab.txt"):
        with _reading(path):
            backend = _from_word_pieces(path, settings)
    else:
        raise location.missing(
            Phrase(
                "{name} has no tokenizer. It needs a tokenizer.json, which transformers' "
                "`tokenizer.save_pretrained(folder)` writes.",
                name=location.name,
            )
        )
    with _reading(path):
        _add_listed_tokens(backend, settings.get("added_tokens_decoder") or {})
    backend.no_truncation()
    backend.no_padding()
    return backend, pieces


def vocabulary_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The files that `read_vocabulary` reads, by name."""
    if tokenizer.sentence_pieces is None:
        return {"tokenizer.json": tokenizer.backend.to_str().encode()}
    source, target = tokenizer.sentence_pieces
    files = {"source.spm": source.model, "target.spm": target.model}
    if target.vocabulary != source.vocabulary:
        files["target_vocab.json"] = to_json(target.vocabulary)
    return files | {"vocab.json": to_json(source.vocabulary)}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises bare Exceptions, and panics are not even so
        raise UserError(f"The tokenizer in {path} is damaged: {error!s:.200}") from None


def _from_merges(
    vocabulary: Path, merges: Path, settings: Mapping[str, Any], kind: str
) -> tokenizers.Tokenizer:
    """These two files leave the rest to the tokenizer's class, of which there are three."""
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    space_first = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=space_first)
    backend.decoder = decoders.ByteLevel()
    _mark_specials(backend)
    if kind.startswith("qwen"):
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = word_splitter(space_first)
    elif kind.startswith(("bart", "roberta")):
        ids = backend.get_vocab()
        end, start = ((name, ids[name]) for name in ("</s>", "<s>"))
        backend.post_processor = processors.RobertaProcessing(end, start)
    elif settings.get("add_bos_token"):  # as OPT's does
        name = text_of(settings.get("bos_token", "<|endoftext|>"))
        special = [(name, backend.token_to_id(name))]
        backend.post_processor = processors.TemplateProcessing([name, "$A"], None, special)
    return backend


def _from_word_pieces(vocabulary: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """BERT's. Its class also names the tokenizers that split words in another way first."""
    kind = settings.get("tokenizer_class") or "BertTokenizer"
    if not kind.startswith("BertTokenizer") or settings.get("never_split"):
        raise UserError(f"{vocabulary} is for a {kind:.80} of its own. It needs a tokenizer.json.")
    made = tokenizers.BertWordPieceTokenizer(
        str(vocabulary),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    return tokenizers.Tokenizer.from_str(made.to_str())


def text_of(token: Any) -> Any:
    """A tokenizer_config.json gives a token as its text, or as an object."""
    return token.get("content") if isinstance(token, dict) else token


def _read_sentence_pieces(location: Location, vocabulary: Path) -> SentencePieces | None:
    tables = {"source": vocabulary, "target": location.file("target_vocab.json") or vocabulary}
    splitters = []
    for side, table in tables.items():
        if (model := location.file(f"{side}.spm")) is None:
            return None
        ids = read_json(table)
        if UNKNOWN not in ids or not all(type(index) is int for index in ids.values()):
            raise UserError(f"{table} is damaged: it must give each token an id, {UNKNOWN} too.")
        splitters.append(Splitter(read_bytes(model), ids))
    return SentencePieces(*splitters)


def _mark_specials(backend: tokenizers.Tokenizer) -> None:
    backend.add_special_tokens([x for x in _USUAL_SPECIALS if backend.token_to_id(x) is not None])


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: Mapping[str, Any]) -> None:
    """Tokens that were added after training may be known to tokenizer_config.json alone."""
    known = backend.get_added_tokens_decoder()
    for key in sorted(listed, key=int):
        if int(key) not in known:
            token = AddedToken(**{k: v for k, v in listed[key].items() if k != "__type"})
            (backend.add_special_tokens if token.special else backend.add_tokens)([token])
