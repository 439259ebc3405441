"""BLEU and chrF, as sacreBLEU computes them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
# Japanese kana, Thai, Lao, Burmese and Khmer: written without spaces, like Chinese.
_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")


@dataclass(frozen=True)
class TranslationScores:
    bleu: float
    chrf: float
    bleu_signature: str
    chrf_signature: str


def score_translations(hypotheses: Sequence[str], references: Sequence[str]) -> TranslationScores:
    """Cased corpus scores, from 0 to 100, against one reference for each translation."""
    from sacrebleu.metrics import BLEU, CHRF

    bleu, chrf = BLEU(tokenize=_word_splitter(references), force=True), CHRF()
    return TranslationScores(
        bleu.corpus_score(list(hypotheses), [list(references)]).score,
        chrf.corpus_score(list(hypotheses), [list(references)]).score,
        str(bleu.get_signature()),
        str(chrf.get_signature()),
    )


def _word_splitter(references: Sequence[str]) -> str:
    """sacreBLEU's default splits at spaces, which would make a Chinese sentence one word."""
    text = "".join(references)
    enough = sum(map(str.isalpha, text)) / 5
    if len(_UNSPACED.findall(text)) > enough:
        return "char"
    return "zh" if len(_HAN.findall(text)) > enough else "13a"
