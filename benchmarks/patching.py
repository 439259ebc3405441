"""Time GPT-2's 144-head patching map beside TransformerLens, and check that the maps agree.

pip install --no-deps --target /tmp/lens transformer_lens einops fancy-einsum jaxtyping \
    wadler-lindig beartype 'typeguard<5' better-abc
PYTHONPATH=/tmp/lens python benchmarks/patching.py

Both sides start from a loaded model, run both texts, and return the whole map. TransformerLens is
timed twice: by its own function for this map, and by the quickest loop that we could write on it.
Install 'transformer_lens<4' to time its HookedTransformer, on which that loop is quicker.
"""

import argparse
import statistics
import time
from importlib.metadata import version

import numpy as np
import torch
import transformer_lens
from harness import row, table
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

import glassformer

TEXT = "When Mary and John went to the store, John gave a drink to"
OTHERS = {
    "the 10th of 14 tokens": "When Mary and John went to the store, Mary gave a drink to",
    "the 1st of 14 tokens": "After John and Mary went to the store, Mary gave a drink to",
}
ANSWERS = " Mary", " John"
HAS_HOOKED = int(version("transformer_lens").partition(".")[0]) < 4


def open_theirs():
    if HAS_HOOKED:
        return transformer_lens.HookedTransformer.from_pretrained("gpt2", device="cpu")
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers("gpt2", device="cpu")


def their_function(model, ids, other, answers):
    def metric(logits):
        return logits[0, -1, answers[0]] - logits[0, -1, answers[1]]

    _, cache = model.run_with_cache(other, names_filter=lambda name: name.endswith("hook_z"))
    return get_act_patch_attn_head_out_all_pos(model, ids, cache, metric) - metric(model(ids))


def their_quickest(model, ids, other, answers):
    """A layer's heads in one batch, with two rows of the head on the last position.

    Before version 4, a run can also start at its own layer. Since then, that skips no work.
    """
    n_layers, n_heads = model.cfg.n_layers, model.cfg.n_heads
    direction = model.W_U[:, answers[0]] - model.W_U[:, answers[1]]
    end, each, rows = {"stop_at_layer": n_layers}, torch.arange(n_heads), []
    _, theirs = model.run_with_cache(other, names_filter=lambda x: x.endswith("hook_z"), **end)
    before, own = model.run_with_cache(ids, names_filter=lambda x: "resid_pre" in x, **end)

    def metric(stream):
        return model.ln_final(stream[:, -1:])[:, 0] @ direction

    for layer in range(n_layers):
        name = f"blocks.{layer}.attn.hook_z"

        def patch(z, hook, name=name):
            z[each, :, each] = theirs[name][0].transpose(0, 1)
            return z

        inputs = own[f"blocks.{layer}.hook_resid_pre"] if HAS_HOOKED else ids
        start = {"start_at_layer": layer} if HAS_HOOKED else {}
        inputs = inputs.repeat_interleave(n_heads, dim=0)
        rows.append(metric(model.run_with_hooks(inputs, fwd_hooks=[(name, patch)], **start, **end)))
    return torch.stack(rows) - metric(before)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    ours, theirs = glassformer.load("gpt2", "cpu"), open_theirs().eval()
    answers = [ours.tokenizer.encode(answer)[0] for answer in ANSWERS]
    print(f"TransformerLens {version('transformer_lens')}, {torch.get_num_threads()} threads\n")
    table("The texts first differ at", "Program", "Seconds", "Times ours", "Largest difference")
    for place, other in OTHERS.items():
        both = [torch.tensor([ours.tokenizer.encode(text)]) for text in (TEXT, other)]
        programs = {
            "glassformer": lambda other=other: glassformer.heads(
                ours, TEXT, ANSWERS[0], versus=ANSWERS[1], other=other
            )["patching"],
            "TransformerLens, its function": lambda x=both: their_function(theirs, *x, answers),
            "TransformerLens, batched by hand": lambda x=both: their_quickest(theirs, *x, answers),
        }
        seconds, maps = {name: [] for name in programs}, {}
        for _ in range(options.repeats):
            for name, program in programs.items():
                started = clock()
                with torch.no_grad():
                    maps[name] = np.array(program().tolist())
                seconds[name].append(clock() - started)
        for name in programs:
            median, gap = statistics.median(seconds[name]), abs(maps[name] - maps["glassformer"])
            ratio = median / statistics.median(seconds["glassformer"])
            row(place, name, f"{median:.2f}", f"{ratio:.1f}", f"{gap.max():.0e}")
            assert gap.max() < 1e-3, f"The map of {name} differs from ours."
    attending = glassformer.heads(ours, TEXT, key=ANSWERS[0]).ranking("attention")
    print("\nGPT-2's attention to Mary:", *(f"{x.head} ({x.value:.2f})" for x in attending[:3]))
    found = glassformer.heads("distilgpt2", maps="induction", device="cpu").ranking("induction")
    print("distilgpt2's induction heads:", *(f"{x.head} ({x.value:.2f})" for x in found[:3]))


if __name__ == "__main__":
    main()
