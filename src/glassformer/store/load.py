"""MODEL -> a model with its weights and its tokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.model.devices import has_fast_bf16, pick_device
from glassformer.model.transformer import Transformer
from glassformer.store import folder, hugging_face
from glassformer.store.assemble import assemble
from glassformer.store.bundle import Bundle
from glassformer.store.locate import Location, locate
from glassformer.store.tensors import open_weights
from glassformer.text.tokenizer import Tokenizer


def load(
    model: str | Path | Bundle,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Bundle:
    """Open a trained model, ready for inference. A bundle is returned as it is.

    Unless `dtype` says otherwise, it computes in bf16 on a GPU that can, and else in fp32.
    """
    if isinstance(model, Bundle):
        return model
    device = pick_device(device)
    if dtype is None:
        dtype = torch.bfloat16 if device.type == "cuda" and has_fast_bf16(device) else torch.float32
    location = locate_trained(model)
    network = load_model(location, device, dtype)
    return Bundle(network, *load_companions(location, network.config))


def locate_trained(model: str | Path) -> Location:
    location = locate(model)
    location.config()  # one that cannot run is refused for that, and before any download
    if location.repository and location.repository.renew_if_withdrawn():
        return locate_trained(model)
    if location.folder is None and location.repository is None:
        raise UserError(
            f"{location.name} is a shape with no weights. Give a model folder or a Hub name, or "
            f"train one with `glassformer train FILE --model {location.name} --out DIR`."
        )
    return location


def load_model(
    location: Location,
    device: torch.device,
    dtype: torch.dtype | None,
    config: ModelConfig | None = None,
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Transformer:
    """The weights alone. With no dtype, they stay as they are stored.

    `config` stands in for the model's own, as it does when fine-tuning changes the dropout.
    """
    family = location.reading().family if location.is_hugging_face else None
    config = config or location.config()
    return assemble(config, family, open_weights(location), device, dtype, convert)


def load_companions(location: Location, config: ModelConfig) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the decoding defaults."""
    if location.is_hugging_face:
        tokenizer, generation = hugging_face.read_companions(location, config)
    else:
        tokenizer, generation = folder.read_companions(location)
    # A model may have more rows than there are tokens. It may lack only spare special tokens.
    beyond = set(range(config.vocab_size, tokenizer.vocab_size))
    roles = (tokenizer.start_id, *tokenizer.end_ids)
    if beyond and not beyond <= tokenizer.backend.get_added_tokens_decoder().keys():
        raise UserError(
            f"The tokenizer of {location.name} has {tokenizer.vocab_size:,} tokens, and its model "
            f"only {config.vocab_size:,}. Use the tokenizer that was saved with the model."
        )
    if not all(0 <= index < config.vocab_size for index in roles):
        raise UserError(f"The start or end token of {location.name} is outside its vocabulary.")
    return tokenizer, generation
