"""Train a byte-level BPE vocabulary. It starts from all 256 bytes, so any text encodes."""

import re
from collections.abc import Iterable
from itertools import chain

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from glassformer.text.tokenizer import Tokenizer

END = "<|endoftext|>"
MIN_VOCAB_SIZE = 257  # the bytes and END

# No token crosses these borders. They are Qwen2's, one of the few sets that llama.cpp knows.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Merging takes time in the square of a word's length, so endless words are learned from in parts.
_LONG_RUN = re.compile(r"(\S{256}|\s{256})")


def word_splitter(space_first: bool = False) -> pre_tokenizers.PreTokenizer:
    words = pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=space_first, use_regex=False)
    return pre_tokenizers.Sequence([words, as_bytes])


def train_tokenizer(texts: Iterable[str], vocab_size: int, end_sources: bool = False) -> Tokenizer:
    """At most `vocab_size` tokens. With `end_sources`, a framed input closes with END."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = word_splitter()
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(chain.from_iterable(map(_LONG_RUN.split, texts)), trainer)
    if end_sources:
        backend.post_processor = processors.TemplateProcessing(
            single=f"$A {END}", special_tokens=[(END, backend.token_to_id(END))]
        )
    return wrap_backend(backend)


def wrap_backend(backend: tokenizers.Tokenizer) -> Tokenizer:
    """In a vocabulary that was trained here, END both starts and ends a text."""
    end_id = backend.get_vocab()[END]
    return Tokenizer(backend, start_id=end_id, end_ids=(end_id,))
