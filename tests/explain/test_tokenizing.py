"""The replay of a tokenizer ends where the real one does, and each of its moves is a real one."""

import io
import json
import random
from itertools import pairwise, product
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

from glassformer.api.explain import explain
from glassformer.explanation.tokens.chapter import tokenize_slowly
from glassformer.explanation.tokens.subwords import learn_merges, likeliest_cuts
from glassformer.text.bpe import train_tokenizer
from glassformer.text.sentence_pieces import SentencePieces, Splitter
from glassformer.text.tokenizer import Tokenizer

CORPUS = ["the cat sat on the mat, and that rat ate the hat", "小猫坐在垫子上 小狗 aaaa 0000"] * 3
PARTS = [
    *[
        "the",
        "cat",
        "at",
        "aa",
        "00",
        ",",
        "小猫",
        "坐",
        "😀",
        "É",
        "ﬁ",
        "<s>",
        "<tool>",
        "\n",
        ">>zh<<",
    ],
    " ",
    " ",
    "  ",
]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def trained(model, trainer, pre_tokenizer, normalizer=None, **changes):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(CORPUS, trainer)
    values = json.loads(backend.to_str())
    values["model"] |= changes
    values["added_tokens"] = values["added_tokens"][:2]
    if changes.get("byte_fallback"):  # as Llama 2's, which cuts no words
        values["pre_tokenizer"] = None
    backend = tokenizers.Tokenizer.from_str(json.dumps(values))
    if normalizer:
        backend.normalizer = normalizer
    backend.add_tokens([AddedToken("<tool>", lstrip=True)])
    backend.post_processor = processors.TemplateProcessing("<s> $A <s>", None, [("<s>", 1)])
    return Tokenizer(backend, 1, (1,))


def marian(kind):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        model_type=kind,
        vocab_size=50,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    names = ["</s>", "<unk>", ">>zh<<", *map(model.id_to_piece, range(3, len(model) - 1))]
    splitter = Splitter(file.getvalue(), {name: index for index, name in enumerate(names)})
    backend = tokenizers.Tokenizer(models.WordLevel(splitter.vocabulary, "<unk>"))
    return Tokenizer(backend, 0, (0,), sentence_pieces=SentencePieces(splitter, splitter))


def bpe(pre_tokenizer, normalizer=None, specials=(), marks={}, **changes):  # noqa: B006
    trainer = trainers.BpeTrainer(**(USUAL | {"special_tokens": [*SPECIALS, *specials]}), **marks)
    return trained(models.BPE(), trainer, pre_tokenizer, normalizer, **changes)


SPECIALS = ["<unk>", "<s>"]
USUAL = {"vocab_size": 400, "special_tokens": SPECIALS, "show_progress": False}
KINDS = {
    "ours": lambda: train_tokenizer(CORPUS, 300, end_sources=True),
    "lacks bytes": lambda: bpe(pre_tokenizers.ByteLevel(), normalizers.NFKC()),
    "ignore_merges": lambda: bpe(pre_tokenizers.ByteLevel(), ignore_merges=True, merges=[]),
    "byte fallback": lambda: bpe(
        pre_tokenizers.Metaspace(),
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        BYTES,
        byte_fallback=True,
    ),
    "marked": lambda: bpe(
        pre_tokenizers.Whitespace(),
        marks={"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"},
        unk_token="<unk>",
        fuse_unk=True,
    ),
    "word piece": lambda: trained(
        models.WordPiece(unk_token="<unk>"),
        trainers.WordPieceTrainer(**USUAL),
        pre_tokenizers.BertPreTokenizer(),
        normalizers.BertNormalizer(),
    ),
    "unigram": lambda: trained(
        models.Unigram(),
        trainers.UnigramTrainer(**USUAL, unk_token="<unk>"),
        pre_tokenizers.Metaspace(),
    ),
    "words": lambda: trained(
        models.WordLevel(unk_token="<unk>"),
        trainers.WordLevelTrainer(**USUAL),
        pre_tokenizers.Whitespace(),
    ),
    "marian": lambda: marian("unigram"),
    "marian that merges": lambda: marian("bpe"),
}


def replayed(tokenizer, text, limit=128):
    example = SimpleNamespace(text=text, target=None, source=None, masks=())
    return tokenize_slowly(SimpleNamespace(tokenizer=tokenizer), example, limit)


@pytest.mark.parametrize("kind", KINDS)
def test_the_replay_gives_the_tokenizers_own_ids(kind):
    tokenizer, dice = KINDS[kind](), random.Random(0)
    for text in ["".join(dice.choices(PARTS, k=dice.randint(1, 12))) for _ in range(30)]:
        found = replayed(tokenizer, text)
        assert found.agrees, text
        assert found.ids == tokenizer.encode_sources([text], markup=True)[0]
        for word in found.words:
            assert not word.start or [word.start, *word.stages()][-1] == word.tokens
    for text in ("the cat sat " * 300, "小猫坐在" * 300):
        found, whole = replayed(tokenizer, text, 20), tokenizer.encode_sources([text])[0]
        assert found.agrees
        assert found.ids == whole[: len(found.ids)]
        assert min(len(whole), 15) <= len(found.ids) <= 20 and found.n_tokens == len(whole)


def test_each_merge_is_what_a_tokenizer_cut_off_at_its_rank_does():
    tokenizer = KINDS["ours"]()
    model = json.loads(tokenizer.backend.to_str())["model"]
    words = replayed(tokenizer, "that aaaaa 小猫坐").words
    assert words[2].characters[:2] == [("·", "20"), ("小", "E5 B0 8F")]
    assert words[2].start[:3] == ["·", "<E5>", "<B0>"]
    spelled = [word for word, _ in tokenizer.backend.pre_tokenizer.pre_tokenize_str("that aaaaa")]
    for word, text in zip(words, spelled, strict=False):
        by_rank = {m.rank: pieces for m, pieces in zip(word.merges, word.stages(), strict=True)}
        assert len(by_rank) > 1
        for rank, pieces in by_rank.items():
            early = models.BPE(model["vocab"], list(map(tuple, model["merges"][: rank + 1])))
            assert [token.value.replace("Ġ", "·") for token in early.tokenize(text)] == pieces


def test_what_is_unusual_is_said(walkthrough):
    def said(tokenizer, text):
        return next(replayed(tokenizer, text).passages(walkthrough))[1]

    assert "tokenizing_dropped" in said(KINDS["lacks bytes"](), "cat 😀")
    assert "tokenizing_unknown" in said(KINDS["word piece"](), "cat 😀")
    assert "tokenizing_unknown" not in said(KINDS["word piece"](), "the cat")
    assert "tokenizing_whole" in said(KINDS["ignore_merges"](), "the cat")
    assert said(KINDS["ours"](), "cat " * 200)[1:] == ["tokenizing_cut", "replay_agrees"]
    assert said(bpe(pre_tokenizers.ByteLevel(), dropout=1.0), "the cat")[-1] == "replay_differs"
    found = replayed(KINDS["word piece"](), "The CAT <s> 😀")
    assert found.normalised == "the cat <s> 😀"
    assert [word.shortcut for word in found.words] == [
        *("frame", None, None, "added", "unknown", "frame")
    ]


def test_the_likeliest_cuts_are_the_best_of_all():
    dice, word = random.Random(0), "abcabca"
    scores = {word[i:j]: -dice.uniform(1, 9) for i in range(7) for j in range(i + 1, i + 4)}
    every = []
    for gaps in product([0, 1], repeat=6):
        edges = [0, *(i + 1 for i in range(6) if gaps[i]), 7]
        if set(pieces := [word[i:j] for i, j in pairwise(edges)]) <= scores.keys():
            every.append(sum(map(scores.get, pieces)))
    found = [sum(cut.scores) for cut in likeliest_cuts(word, scores, 3, -99)]
    assert found == pytest.approx(sorted(every, reverse=True)[:3])


def test_merges_are_learned_as_our_trainer_learns_them():
    words = ["abc"] * 9 + ["bcd"] * 4 + ["abd"] * 2  # no two pairs tie
    real = json.loads(train_tokenizer(words, 300).backend.to_str())["model"]["merges"]
    rounds = learn_merges([[bytes([byte]) for byte in word.encode()] for word in words])
    best = [pairs[0] for pairs, _ in rounds]
    assert [[left.decode(), right.decode()] for left, right, _ in best[:3]] == real[:3]
    assert [pair.times for pair in best[:3]] == [13, 9, 4]


def test_the_chapter_has_the_ids_that_the_model_read(reverser, walkthrough):
    trace = explain(reverser, " hc 猫 ", "ch", chapters=["tokenizing"])
    assert trace.tokenizing.ids == trace["encoder.embedding.ids"][0].tolist()
    assert explain(reverser, [5, 6], [7], chapters=["tokenizing"]).tokenizing is None
    record = walkthrough.to_dict()["tokenizing"]
    assert record["method"] is None
    assert record["learning"]["rounds"][0]["pairs"][0] == {"left": "h", "right": "e", "times": 2}
