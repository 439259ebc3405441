"""Generate on a CPU beside transformers, llama.cpp and CTranslate2, taking turns.

    pip install llama-cpp-python ctranslate2
    python benchmarks/decoding.py TEXT_FILE [MODEL...]

TEXT_FILE supplies the prompts. The models default to GPT-2 and SmolLM2. The peers run exports of
the same weights, and glassformer is timed through `glassformer.generate`, sampling included.
A MODEL may also be a name in SHAPES, which gets random weights and meets transformers alone.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from harness import GLASSFORMER, row, table, timed
from peers import decoders
from peers.decoders import apart, wait_for_quiet

import glassformer
from glassformer.decode.fast import native
from glassformer.model.experts import MixtureOfExperts

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# Mixtures that fit a laptop, with a few wide experts and with many narrow ones, and a dense model.
_WIDTHS = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
SHAPES = {
    # Llama 3.2 1B's blocks.
    "random-1b": (
        "llama",
        {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
        | {"max_position_embeddings": 8192, "rope_theta": 500_000.0},
    ),
    "random-mixtral": ("mixtral", _WIDTHS | {"num_hidden_layers": 6, "intermediate_size": 3584}),
    "random-qwen3-moe": (
        "qwen3_moe",
        _WIDTHS | {"num_hidden_layers": 8, "num_experts": 64, "moe_intermediate_size": 384},
    ),
    "random-gemma3": (
        "gemma3_text",
        {"hidden_size": 640, "num_hidden_layers": 18, "intermediate_size": 2048}
        | {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512},
    ),
}
WORK = {"decode": (32, 64), "prompt": (512, 1), "long": (1000, 16)}  # tokens read, and written
FIRST_TOKEN = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
print(model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=1))
"""


def with_glassformer(bundle, quantize=None, **sampling):
    def decode(prompt, n):
        text, options = bundle.tokenizer.decode(prompt), sampling or {"temperature": 0}
        result = glassformer.generate(
            bundle, text, max_tokens=n, ignore_eos=True, quantize=quantize, **options
        )
        return result.prompt_tokens_per_second, result.decode_tokens_per_second

    return decode


def exported(bundle, path, to, precision=None):
    return path if path.exists() else glassformer.export(bundle, to, path, precision).path


def with_random_weights(shape, folder):
    """Made by transformers, with SmolLM2's tokenizer."""
    if not folder.exists():
        (family, settings), tokenizer = (
            SHAPES[shape],
            transformers.AutoTokenizer.from_pretrained(MODELS[1]),
        )
        config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **settings)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(
            folder
        )
        tokenizer.save_pretrained(folder)
    return folder


def contestants(bundle, folder, threads, all_peers):
    """(program, bytes for each weight) -> its decoders, of which the fastest counts."""
    hf, context = exported(bundle, folder / "hf", "hf"), min(1024, bundle.model.config.context)
    programs = {
        ("glassformer fp32", 4): [with_glassformer(bundle)],
        ("glassformer int8", 1): [with_glassformer(bundle, "int8")],
        ("the same, top-p 0.9", 1): [with_glassformer(bundle, "int8", temperature=1, top_p=0.9)],
        ("transformers fp32", 4): [apart(decoders.with_transformers, hf, threads)],
    }
    if not all_peers:
        return programs
    converted = decoders.convert_to_ctranslate2(hf, folder / "ctranslate2")

    def llama_cpp(precision):
        path = exported(bundle, folder / f"{precision}.gguf", "gguf", precision)
        return [apart(decoders.with_llama_cpp, path, threads, context, on) for on in (False, True)]

    def ctranslate2(precision):
        counts = {threads, 1} if precision == "int8" else {threads}  # int8 may be faster on one
        return [apart(decoders.with_ctranslate2, converted, n, precision) for n in counts]

    return programs | {
        ("llama.cpp f32", 4): llama_cpp("f32"),
        ("CTranslate2 fp32", 4): ctranslate2("float32"),
        ("llama.cpp Q8_0", 34 / 32): llama_cpp("q8_0"),
        ("CTranslate2 int8", 1): ctranslate2("int8"),
    }


def race(programs, prompt, n, rounds):
    """Each program's median speed: of reading if only one token is written, else of writing."""
    results = {name: [] for name in programs}
    best = {}
    for turn in range(rounds):
        for name, settings in programs.items():
            tried = {}
            for decode in [best[name]] if turn else settings:
                wait_for_quiet()
                tried[decode] = decode(prompt, n)[n > 1]
            best[name] = max(tried, key=tried.get)
            results[name].append(tried[best[name]])
    return {name: statistics.median(speeds) for name, speeds in results.items()}


def memory_speed(n_bytes):
    """Bytes a second in the fastest of several plain sums over this much memory."""
    numbers, seconds = torch.ones(int(n_bytes) // 4), []
    for _ in range(7):
        started = time.perf_counter()
        numbers.sum()
        seconds.append(time.perf_counter() - started)
    return n_bytes / min(seconds)


def weights_read(module):
    """For one token, which visits only some experts."""
    if isinstance(module, torch.nn.Linear):
        return module.weight.numel()
    total = sum(map(weights_read, module.children()))
    if isinstance(module, MixtureOfExperts):
        total -= sum(map(weights_read, module.experts[module.router.mixture.active :]))
    return total


def compare(model, text, folder, options):
    is_shape = model in SHAPES
    bundle = glassformer.load(
        with_random_weights(model, folder / "hf") if is_shape else model, "cpu"
    )
    programs = contestants(bundle, folder, options.threads, all_peers=not is_shape)
    ids = bundle.tokenizer.encode(text)
    for settings in programs.values():
        for decode in settings:
            decode(ids[:4], 2)
    context = bundle.model.config.context
    results = {
        work: race(programs, ids[:n_read], min(n_written, context - n_read), options.rounds)
        for work, (n_read, n_written) in WORK.items()
        if work in options.only and n_read < context
    }
    n_weights = weights_read(bundle.model)
    limits = {size: memory_speed(n_weights * size) for size in (4, 1)}
    print(f"\n{model}: tokens a second. A sum reads as much memory as the weights take at")
    print(f"{limits[4] / 1e9:.0f} GB/s in fp32, and {limits[1] / 1e9:.0f} GB/s in int8.\n")
    table("Program", *results, "decode, of the memory limit")
    for key in programs:
        name, size = key
        share = results.get("decode", {}).get(key, 0) * n_weights * size / limits[round(size)]
        row(
            name,
            *(f"{speeds[key]:,.0f}" for speeds in results.values()),
            f"{share:.0%}" if share else "",
        )


def compare_starts(model, folder, rounds):
    ours = [*GLASSFORMER, "generate", folder / "hf", "Hello", "--max-tokens", 1, "--device", "cpu"]
    commands = {
        "glassformer": ours,
        "glassformer int8": [*ours, "--quantize", "int8"],
        "transformers": [sys.executable, "-c", FIRST_TOKEN, folder / "hf"],
        "import torch alone": [sys.executable, "-c", "import torch"],
    }
    seconds = [[timed(command)[0] for command in commands.values()] for _ in range(rounds)]
    print(f"\n{model}: seconds for a whole process that writes one token\n")
    table(*commands)
    row(*(f"{statistics.median(runs):.2f}" for runs in zip(*seconds, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", nargs="+", choices=[*WORK, "start"], default=[*WORK, "start"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--exports", type=Path, help="a folder that keeps them for the next run")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    native.load()
    text = options.text.read_text(encoding="utf-8-sig")[:20_000]
    with tempfile.TemporaryDirectory() as temporary:
        for model in options.models:
            folder = (options.exports or Path(temporary)) / re.sub(r"\W", "-", model)
            compare(model, text, folder, options)
            if "start" in options.only:
                compare_starts(model, folder, options.rounds)


if __name__ == "__main__":
    main()
