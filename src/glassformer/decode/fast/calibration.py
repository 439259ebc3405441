"""What each matrix is usually multiplied by, measured on a little text of the model's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from glassformer.decode.state import Engine
from glassformer.model.experts import MixtureOfExperts
from glassformer.model.transformer import Transformer

_N_TEXTS, _LENGTH = 3, 40


class Inputs(NamedTuple):
    """Channel by channel."""

    loudness: Tensor  # the root mean square distance from the median
    typical: Tensor  # the median


@torch.no_grad()
def usual_inputs(model: Transformer, engine: Engine) -> dict[int, Inputs]:
    """By the id of each matrix. `engine` runs the same model."""
    inputs, routed = {}, {}
    mixtures = {
        id(x.router.logits.weight): x for x in model.modules() if type(x) is MixtureOfExperts
    }

    class Listener(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is F.linear:
                x = args[0].flatten(0, -2)
                if id(args[1]) in mixtures:
                    routed[mixtures[id(args[1])]] = x
                typical = x.median(dim=0).values
                inputs[id(args[1])] = Inputs((x - typical).square().mean(dim=0).sqrt(), typical)
                return _linear_in_fp32(*args)
            if func is F.embedding:  # however the weights are stored, this pass is in fp32
                return func(*args, **kwargs).float()
            return func(*args, **kwargs or {})

    ids, source = _own_text(engine)
    with Listener():
        model(ids, source=source)
        for mixture, x in routed.items():  # an expert's own few tokens would show too little
            for expert in mixture.experts:
                expert(x)
    return inputs


def _linear_in_fp32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A few rows at a time, since a whole vocabulary's matrix would be a large copy."""
    slices: Sequence[Tensor] = weight.split(max(1, 2**21 // weight.shape[1]))
    return torch.cat([x @ rows.float().T for rows in slices], -1) + (0 if bias is None else bias)


def _own_text(engine: Engine) -> tuple[Tensor, Tensor | None]:
    """Sampled, since arbitrary tokens are unlike any text. Only a source has to be arbitrary."""
    config, dice = engine.config, torch.Generator().manual_seed(0)
    shape = (_N_TEXTS, min(_LENGTH, config.context))
    ids = torch.randint(config.vocab_size, shape, generator=dice)
    source = torch.randint(config.source_vocab_size or config.vocab_size, shape, generator=dice)
    state = engine.start(_N_TEXTS, source.tolist() if config.has_encoder else None)
    for t in range(1, shape[1]):
        logits = torch.from_numpy(state.feed(ids[:, t - 1, None].tolist())).nan_to_num()
        ids[:, t] = logits.softmax(dim=-1).multinomial(1, generator=dice)[:, 0]
    return ids, source if config.has_encoder else None
