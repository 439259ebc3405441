"""Greedy decoding on a GPU in bf16, beside transformers, with random weights of real shapes.

python benchmarks/decoding_gpu.py
"""

import statistics
import tempfile
import time

import torch
import transformers
from harness import row, table

from glassformer.decode.eager import EagerEngine
from glassformer.decode.graphed import GraphedEngine
from glassformer.store.load import load_model, locate_trained

PROMPT, NEW, ROUNDS = 32, 64, 3


def llama(vocab_size, width, layers, heads, kv_heads, d_ff):
    return transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=d_ff,
        tie_word_embeddings=True,
    )


SHAPES = {
    "GPT-2": transformers.GPT2Config(),
    "SmolLM2-135M": llama(49_152, 576, 30, 9, 3, 1536),
    "Llama 3.2 1B": llama(128_256, 2048, 16, 32, 8, 8192),
}


def decode(engine, prompts):
    state, tokens = engine.start(len(prompts)), prompts.tolist()
    for _ in range(NEW):
        tokens = state.feed(tokens).argmax(axis=1)[:, None].tolist()


def speed(run, *arguments):
    """New tokens a second for the whole call, the prompt and any graph capture included."""
    seconds = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        run(*arguments)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return f"{NEW / statistics.median(seconds[1:]):,.0f}"


def compare(name, config):
    with torch.device("cuda"):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = load_model(locate_trained(folder), torch.device("cuda"), torch.bfloat16)
    prompts = torch.randint(config.vocab_size, (1, PROMPT), device="cuda")
    options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    graphed = GraphedEngine(ours)
    row(
        name,
        speed(lambda: theirs.generate(prompts, **options)),
        # With a static cache transformers compiles its step, in the first call, which is not timed.
        speed(lambda: theirs.generate(prompts, cache_implementation="static", **options)),
        speed(decode, EagerEngine(ours), prompts),
        speed(lambda: decode(GraphedEngine(ours), prompts)),
        speed(decode, graphed, prompts),
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{torch.cuda.get_device_name()}: tokens a second, {NEW} after a prompt of {PROMPT}\n")
    table(
        "Shape", "transformers", "compiled", "ours, eager", "ours", "ours, graph already captured"
    )
    for name, config in SHAPES.items():
        compare(name, config)
