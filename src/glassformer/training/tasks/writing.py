"""A few tokens from a model that has just been trained."""

from collections.abc import Iterator

from glassformer.store.bundle import Bundle

_N_TOKENS = 80


def continuation(bundle: Bundle, prompt: list[int], temperature: float) -> Iterator[str]:
    # Imported late, so that a run's first step does not wait for them.
    from glassformer.decode.engines import JobSize, open_engine
    from glassformer.decode.generate import Continuation, Decoding, DecodingPlan
    from glassformer.decode.sample import Sampling

    plan = DecodingPlan(bundle, Sampling(_N_TOKENS, temperature, seed=0), lambda _: None)
    engine = open_engine(bundle, None, plan.note, JobSize(_N_TOKENS, len(prompt) + _N_TOKENS), 0)
    return Decoding(engine, streaming=True).stream(Continuation(plan, prompt))
