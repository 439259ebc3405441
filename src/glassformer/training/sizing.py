"""From the compute and the data that a run has, to the model and the rates that suit them.

Each rule is a line through measured optima. docs/training.md says how they were found.
"""

import math
from dataclasses import dataclass

from glassformer.config.model import ModelConfig
from glassformer.config.optimizer import Tuning
from glassformer.config.workload import OptimizerName
from glassformer.model.initialize import embedding_spread
from glassformer.text.bpe import MIN_VOCAB_SIZE
from glassformer.training.recipe import Kind

_HALF_MINUTE = 5e12  # FLOPs, on a laptop


def flops_for_steps(steps: int) -> float:
    """The compute that these rules would spend in about this many steps."""
    return _HALF_MINUTE * (steps / 550) ** 2.9


@dataclass(frozen=True)
class Scale:
    kind: Kind
    flops: float
    n_bytes: int
    n_wide_characters: int  # common ones of several bytes, each of which needs a token

    @property
    def compute(self) -> float:
        """In half-minutes of a laptop, and no more than this much data can make use of."""
        return min(self.flops, 1.1e14 * (self.n_bytes / 1e6) ** 1.45) / _HALF_MINUTE


def vocabulary_size(scale: Scale) -> int:
    """More tokens mean fewer positions to compute, but a dearer head and fewer examples of each."""
    compute, megabytes = scale.compute, scale.n_bytes / 1e6
    if scale.kind == "pairs":  # whole words are much easier to translate than their parts
        size = min(5600 * compute**0.3, 4200 * megabytes**0.5) + scale.n_wide_characters / 2
    else:
        size = min(2048 * max(1, compute) ** 0.25, 1536 * max(1, megabytes) ** 0.5)
        size += 1.5 * scale.n_wide_characters
    size = min(size, scale.n_bytes / 24, 2**15)
    return max(MIN_VOCAB_SIZE, _multiple(size, 128))


def smallest_vocabulary(config: ModelConfig) -> int:
    """One tokenizer serves both sides."""
    return min(config.vocab_size, config.source_vocab_size or config.vocab_size)


def shape(scale: Scale, vocab_size: int) -> ModelConfig:
    """A decoder with Qwen3's switches, or an encoder-decoder of the same blocks."""
    size = min(4.7e5 * scale.compute**0.5, 1.2e6 * (scale.n_bytes / 1e6) ** 0.55)  # of the blocks
    d_model = _width(128 * (size / 4.9e5) ** 0.32)
    n_layers = max(1, round(size / (10 * d_model**2)))
    context = 2 ** round(math.log2(_clamp(128 * scale.compute**0.3, 64, 1024)))
    if scale.kind != "pairs":
        d_ff = d_model * (2 if n_layers > 1 and d_model < 384 else 3)
        return ModelConfig(
            vocab_size, d_model, n_layers, heads(d_model), d_ff, context, qk_norm=True
        )
    d_model = _width(128 * (size / 9e5) ** 0.4)
    depth = max(2, round(size / (10.5 * d_model**2)))
    return ModelConfig(
        vocab_size,
        d_model,
        depth // 2,
        heads(d_model, at_least=4),
        2 * d_model,
        context,
        n_encoder_layers=depth - depth // 2,
        tie_embeddings=True,
    )


def heads(d_model: int, at_least: int = 2) -> int:
    """Heads about 64 wide, of an even width that divides the model's."""
    counts = [n for n in range(1, min(d_model, 512)) if d_model % (2 * n) == 0] or [1]
    return min(counts, key=lambda n: abs(math.log(n / max(at_least, d_model / 60))))


def most_tokens(n_tokens: int, is_fine_tuning: bool) -> float:
    """A run that reads more than this only learns its data by heart."""
    return 3 * n_tokens if is_fine_tuning else max(32 * n_tokens, 2e5)


def tokens_per_step(n_tokens_in_run: float) -> float:
    return 2048 * (n_tokens_in_run / 1.2e6) ** 0.45


def tokens_for_steps(steps: int) -> float:
    """The length of the run to which `tokens_per_step` gives this many steps."""
    return (steps * tokens_per_step(1)) ** (1 / 0.55)


@dataclass(frozen=True)
class Course:
    """How long a run is, in steps and in passes over its data."""

    kind: Kind
    steps: int
    epochs: float

    def ties_embeddings(self, tokens_per_entry: float) -> bool:
        """One matrix for input and output pays when most tokens are rare, and often reread."""
        return self.kind == "pairs" or (tokens_per_entry < 80 and self.epochs > 4)

    @property
    def dropout(self) -> float:
        return self._ramp(0.5, 0.17) if self.kind == "pairs" else self._ramp(5, 0.17)

    @property
    def input_noise(self) -> float:
        return self._ramp(6, 0.05)

    @property
    def token_splitting(self) -> float:
        by_kind = {"text": self._ramp(5, 0.25), "pairs": self._ramp(3, 0.4)}
        return by_kind.get(self.kind, 0.0)

    def _ramp(self, start: float, height: float) -> float:
        """Zero up to `start` epochs and `height` at 30, rising alike with each doubling."""
        return round(height * _clamp(math.log(self.epochs / start, 30 / start), 0, 1.5), 2)

    def tuning(self, config: ModelConfig, optimizer: OptimizerName) -> Tuning:
        haste = (500 / _clamp(self.steps, 150, 50_000)) ** 0.5  # short runs take bolder steps
        narrowness = (128 / config.d_model) ** 0.5
        is_post_norm = config.norm_placement == "post"
        is_delicate = is_post_norm or self.kind == "pairs"
        embedding_rate = _clamp(0.13 * haste, 0.03, 0.3)
        if optimizer == "muon":
            matrix_rate = 0.017 * haste**0.4 if is_delicate else 0.032 * haste**0.6
            rate = 0.005 * haste**0.6 * narrowness
        elif optimizer == "adamw":
            matrix_rate = rate = (0.002 if is_post_norm else 0.004) * narrowness**2
        else:
            # SGD moves a weight by its gradient, and all of those together are clipped to a
            # length of 1. A token's embedding gets a tiny share of that.
            boldest = 1.0 if config.tie_embeddings else 1.5 if is_delicate else 3.0
            matrix_rate = rate = boldest * min(1, haste) ** 0.6
            embedding_rate = 300 * rate
        # Decay forgets about half of the weights in each pass, or in a run of one pass or less.
        forgetting = _clamp(0.25 * self.epochs**0.6, 0.25, 0.6)
        steps_per_pass = max(100 if self.kind == "pairs" else 30, self.steps / max(1, self.epochs))
        return Tuning(
            rate=_tidy(rate),
            embedding_rate=_tidy(embedding_spread(config) * embedding_rate),
            muon_rate=_tidy(matrix_rate),
            momentum=round(1 - _clamp(0.1 * haste, 0.05, 0.2), 2),
            beta1=0.85,
            beta2=0.99,
            eps=1e-10,
            weight_decay=_tidy(forgetting / (matrix_rate * steps_per_pass)),
            clip=None if optimizer == "muon" else 1.0,
            label_smoothing=0.1 * (self.kind == "pairs"),
        )


def fine_tuning(config: ModelConfig, optimizer: OptimizerName, lora: bool) -> Tuning:
    """Wider models need gentler rates, and LoRA's thin matrices about ten times the full ones."""
    if optimizer == "sgd":
        lora_rate = 8 if config.has_encoder else 24
        return Tuning(_tidy((lora_rate if lora else 2.4) / config.d_model**0.5), clip=1.0)
    rate = _tidy((0.4 if lora else 0.05) / config.d_model)
    return Tuning(rate, muon_rate=_tidy(10 * rate), beta2=0.99, clip=1.0)


def _width(wanted: float) -> int:
    return max(64, _multiple(wanted, 32 if wanted < 256 else 128))


def _multiple(value: float, unit: int) -> int:
    return unit * round(value / unit)


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(high, value))


def _tidy(value: float) -> float:
    return float(f"{value:.2g}")
