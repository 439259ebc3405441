"""What int8 and int4 cost in accuracy, measured token by token through the kernels that decode.

    python benchmarks/quantized.py TEXT_FILE [MODEL...]

With llama.cpp's llama-quantize on the PATH, the weights of its Q4_0 file are scored too. They run
in fp32, so they are spared the rounding of inputs that llama.cpp would add.
"""

import argparse
import math
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from harness import row, table

import glassformer
from glassformer.decode.engines import open_engine
from glassformer.decode.fast import native

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def with_q4_0_weights(model):
    """Its blocks are rounded as gguf rounds them, and the embedding is read from the real file."""
    bundle, kind = glassformer.load(model, "cpu"), gguf.GGMLQuantizationType.Q4_0
    with tempfile.TemporaryDirectory() as folder:
        whole, small = Path(folder, "f16.gguf"), Path(folder, "q4_0.gguf")
        glassformer.export(bundle, "gguf", whole, "f16")
        subprocess.run(["llama-quantize", whole, small, "Q4_0"], check=True, capture_output=True)
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(small).tensors}
        head = tensors.get("output.weight", tensors["token_embd.weight"])
        bundle.model.head.weight.data = torch.tensor(gguf.dequantize(head.data, head.tensor_type))
        n_bytes = sum(int(tensor.n_bytes) for tensor in tensors.values())
    for layer in bundle.model.decoder.blocks.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = gguf.quantize(layer.weight.detach().numpy(), kind)
            layer.weight.data = torch.from_numpy(gguf.dequantize(packed, kind))
    return open_engine(bundle), n_bytes


def bytes_of(engine):
    tensors = (x for program in engine.programs.values() for x in program.tensors)
    config = engine.config
    positions = 4 * config.context * config.d_model if config.positions == "learned" else 0
    return positions + sum({x.data_ptr(): x.nbytes for x in tensors}.values())


def compare(model, text, n_windows, length):
    """The windows are spread evenly through the text, and decoded as one batch."""
    bundle = glassformer.load(model, "cpu")
    engines = {name or "fp32": open_engine(bundle, name) for name in (None, "int8", "int4")}
    sizes = {name: bytes_of(engine) for name, engine in engines.items()}
    if shutil.which("llama-quantize"):
        engines["Q4_0"], sizes["Q4_0"] = with_q4_0_weights(model)
    ids = torch.tensor(bundle.tokenizer.encode(text))
    starts = torch.linspace(0, len(ids) - length - 1, n_windows).long()
    windows = ids[starts[:, None] + torch.arange(length + 1)]
    states = [engine.start(n_windows) for engine in engines.values()]
    losses, divergences = torch.zeros(2, len(states))
    for position in range(length):
        tokens, targets = windows[:, position, None].tolist(), windows[:, position + 1]
        found = torch.stack([torch.from_numpy(x.feed(tokens)) for x in states]).log_softmax(-1)
        losses -= found[:, range(n_windows), targets].mean(dim=1) / length
        divergences += (found[0].exp() * (found[0] - found)).sum(-1).mean(dim=1) / length
    for name, loss, divergence in zip(engines, losses, divergences, strict=True):
        row(model, name, f"{sizes[name] / 1e6:.1f}", f"{math.exp(loss):.2f}", f"{divergence:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    native.load()
    table("Model", "Weights", "MB", "Perplexity", "KL divergence")
    for model in options.models:
        text = options.text.read_text(encoding="utf-8-sig")
        compare(model, text, options.windows, options.length)
