"""One engine for a job that comes in parts, between which the user may change the model."""

from glassformer.decode.checksums import checksums_of
from glassformer.decode.engines import WithoutKernels, choose_engine
from glassformer.decode.fast import native
from glassformer.decode.state import Engine
from glassformer.edits.departures import Departures, departures
from glassformer.model.transformer import Transformer
from glassformer.store.bundle import Bundle
from glassformer.text.files import Notify


class EngineKeeper:
    engine: Engine

    def __init__(
        self, bundle: Bundle, quantize: str | None, note: Notify, seed: int | None, may_change: bool
    ) -> None:
        self.may_change = may_change  # since the caller holds the model too
        self.bundle, self.quantize, self.note, self.seed = bundle, quantize, note, seed
        self.fingerprint: object = None
        self.current()  # a refusal or a note comes before the first part

    def current(self) -> Engine:
        """The same as last time, unless the model has changed or the kernels have become ready."""
        model, changed = self.bundle.model, departures(self.bundle.model)
        fingerprint = _fingerprint(model, changed), self.may_change and checksums_of(model)
        is_same = fingerprint == self.fingerprint
        if not is_same or (isinstance(self.engine, WithoutKernels) and native.is_compiled()):
            self.engine = choose_engine(model, changed, self.quantize, self.note, seed=self.seed)
            self.fingerprint = fingerprint
        return self.engine


def _fingerprint(model: Transformer, changed: Departures) -> object:
    weight = next(model.parameters())
    tensors = [(x.data_ptr(), x.is_inference() or x._version) for x in model.parameters()]
    if not changed or weight.is_meta:
        return tensors, changed
    from glassformer.decode.checked import running
    from glassformer.decode.direct import forward_logits

    # A user's code may read any variable, so only its results show whether it is still the same.
    config = model.config
    vocab_size = config.smallest_vocab_size
    ids = [n % vocab_size for n in range(min(8, config.context))]
    with running(model, seed=0):
        logits = forward_logits(model, ids, ids if config.has_encoder else None)
    return tensors, changed, logits.tobytes()
