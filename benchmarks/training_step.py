"""One training step at nanoGPT's own shape, batch and optimizer, beside nanoGPT's.

    python benchmarks/training_step.py NANOGPT_CLONE [--device cuda]

On a CPU the shape is that of its README's CPU command. On a GPU it is GPT-2 124M, compiled.
"""

import argparse
import statistics
import sys
import time

import torch
from harness import row, table

from glassformer.cli.process import keep_freed_memory
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.presets import PRESETS
from glassformer.config.workload import Workload
from glassformer.model import Transformer
from glassformer.model.devices import has_fast_bf16
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner

TUNING = OptimizerConfig(rate=1e-3, beta2=0.99, weight_decay=0.1, clip=1.0)
# nanoGPT's default has no biases, not even in its norms. Our LayerNorm keeps its bias.
GPT2 = PRESETS["gpt2-small"].replace(vocab_size=50_304, activation="gelu", bias="none")
SMALL = GPT2.replace(vocab_size=65, d_model=128, n_layers=4, n_heads=4, d_ff=512, context=64)


def nanogpt_step(config, ids, device):
    from model import GPT, GPTConfig

    sizes = (config.context, config.vocab_size, config.n_layers, config.n_heads, config.d_model)
    model = GPT(GPTConfig(*sizes, bias=False)).to(device)
    optimizer = model.configure_optimizers(0.1, 1e-3, (0.9, 0.99), device.type)
    on_gpu = device.type == "cuda"
    forward = torch.compile(model) if on_gpu else model

    def step():
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            _, loss = forward(ids.to(device), ids.to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def our_step(config, ids, device, precision, attention):
    workload = Workload(*ids.shape, precision=precision, attention=attention, device=device.type)
    model = Transformer(config)
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        torch.nn.init.normal_(matrix, std=0.02)  # as nanoGPT's: a CPU's exp depends on its input
    learner = Learner(model, workload, TUNING, device)
    if device.type == "cuda":
        learner.compile()
    return lambda: learner.step([Batch(ids, ids)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt")
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    sys.path.insert(0, arguments.nanogpt)
    keep_freed_memory()  # for both, since they share the process
    device, on_gpu = arguments.device, arguments.device.type == "cuda"
    config = GPT2 if on_gpu else SMALL
    ids = torch.randint(config.vocab_size, (32 if on_gpu else 12, config.context))
    ways = [("bf16-mixed" if on_gpu else "fp32", "fused")]
    if has_fast_bf16(device):
        ways += [("bf16", "fused")] if on_gpu else [("fp32", "explicit"), ("bf16", "explicit")]
    steps = {"nanoGPT": nanogpt_step(config, ids, device)}
    steps |= {
        f"glassformer, {way[0]}, {way[1]} attention": our_step(config, ids, device, *way)
        for way in ways
    }
    times = {name: [] for name in steps}
    for _ in range(10):  # in turns, so that a slow moment of the machine falls on all alike
        for name, step in steps.items():
            for _ in range(5):
                started = time.perf_counter()
                step().item()
                times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    table("Step", "Milliseconds", "Tokens a second", "Speed against nanoGPT")
    for name, seconds in medians.items():
        speed = medians["nanoGPT"] / seconds
        row(name, f"{1000 * seconds:.1f}", f"{ids.numel() / seconds:,.0f}", f"{speed:.2f}×")


if __name__ == "__main__":
    main()
