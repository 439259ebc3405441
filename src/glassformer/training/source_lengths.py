"""Measure a run's sources, and keep the result with its data until the model is saved."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from glassformer.store.files import read_json, to_json
from glassformer.text.sentences import split_sentences
from glassformer.text.source_lengths import SourceLengths, read_source_lengths, source_lengths_entry
from glassformer.text.tokenizer import Tokenizer

_FILE = "source_lengths.json"
# The sample ends when it has both so many pairs and so many characters.
_PAIRS, _CHARACTERS = 200, 2**18
# Sources of several sentences teach a model little while they are a smaller share than this.
_RARE = 0.05


def record_source_lengths(
    shuffled: Iterable[tuple[str, str]], tokenizer: Tokenizer, folder: Path
) -> None:
    sample, n_characters = [], 0
    for pair in shuffled:
        sample.append(pair)
        n_characters += sum(map(len, pair))
        if len(sample) >= _PAIRS and n_characters >= _CHARACTERS:
            break
    tokens = max(map(len, tokenizer.encode_sources([source for source, _ in sample])))
    if base := tokenizer.source_lengths:  # fine-tuning does not unteach the base's long sentences
        tokens = max(tokens, base.tokens or 0)
    lengths = measure_sources(sample, tokens)
    (folder / _FILE).write_bytes(to_json(source_lengths_entry(lengths)))


def measure_sources(pairs: Sequence[tuple[str, str]], most_tokens: int) -> SourceLengths:
    counts = [[len(split_sentences(side)) for side in pair] for pair in pairs]
    several = [(source, target) for source, target in counts if source > 1]
    if len(several) <= _RARE * len(counts):
        return SourceLengths(1, most_tokens)
    usual = sorted(source for source, _ in counts)[len(counts) * 99 // 100]
    n_alike = sum(abs(source - target) <= source // 4 for source, target in several)
    return SourceLengths(usual, most_tokens, divisible=2 * n_alike >= len(several))


def with_source_lengths(tokenizer: Tokenizer, folder: Path, is_new_translator: bool) -> Tokenizer:
    """With what the run has recorded, or else with what a base model came with."""
    recorded = read_json(folder / _FILE) if (folder / _FILE).exists() else {}
    default = SourceLengths() if is_new_translator else tokenizer.source_lengths
    return replace(tokenizer, source_lengths=read_source_lengths(recorded, default))
