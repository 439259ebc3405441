"""One fine-tuning step with AdamW and no recomputation, ours beside transformers'.

    python benchmarks/finetune_step.py [MODEL] [--batch 2] [--seq 1024] [--steps 2] [--lora 16]

MODEL may be a name in decoding.py's SHAPES. With `--lora`, their side is PEFT over a bf16 base.
Each side runs in a process of its own, on the same weights and tokens. The first step makes the
optimizer's state and is not measured. Of the later ones, the quickest is reported, with the most
tensor bytes that were alive during it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import row, table
from torch.profiler import ProfilerActivity, profile

SIDES = ("transformers fp32", "glassformer fp32", "glassformer bf16-mixed", "glassformer bf16")
LORA_SIDES = ("transformers bf16", "glassformer bf16")
RATE = 1e-5


def their_step(arguments, ids, precision):
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    if arguments.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=arguments.lora, target_modules="all-linear"))
    model.to(ids.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)

    def step():
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def state():
        moments = [x for entry in optimizer.state.values() for x in entry.values()]
        return [*model.parameters(), *moments]

    return step, state


def our_step(arguments, ids, precision):
    from glassformer import Workload, load
    from glassformer.config.optimizer import OptimizerConfig
    from glassformer.step.batch import IGNORE, Batch
    from glassformer.step.learner import Learner

    model = load(arguments.model, ids.device, torch.float32).model
    workload = Workload(
        *ids.shape, precision=precision, lora_rank=arguments.lora, device=ids.device.type
    )
    learner = Learner(model, workload, OptimizerConfig(rate=RATE, weight_decay=0.01))
    batch = Batch(ids, torch.nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORE))

    def state():
        slots = learner.optimizer.slots
        return [*model.parameters(), *(x for slot in slots for x in (slot.master, *slot.moments))]

    return lambda: learner.step([batch]).item(), state


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def seconds_and_peak(step, state, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return timed(step), torch.cuda.max_memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        seconds = timed(step)
    events = [x for x in recording.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    resident = {tensor.data_ptr(): tensor.nbytes for tensor in state()}
    return seconds, sum(resident.values()) + int(torch.tensor(changes).cumsum(0).max())


def measure(arguments):
    stack, precision = arguments.side.split()
    torch.manual_seed(0)
    ids = torch.randint(1000, (arguments.batch, arguments.seq)).to(arguments.device)
    make = our_step if stack == "glassformer" else their_step
    step, state = make(arguments, ids, precision)
    first_loss = step()
    runs = [seconds_and_peak(step, state, arguments.device) for _ in range(arguments.steps)]
    seconds, peak = min(runs)
    print(json.dumps({"seconds": seconds, "peak": peak, "loss": first_loss}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--seq", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--side", choices={*SIDES, *LORA_SIDES}, help="measure this one alone, as JSON"
    )
    arguments = parser.parse_args()
    if arguments.side:
        return measure(arguments)

    with tempfile.TemporaryDirectory() as folder:
        return compare(arguments, Path(folder))


def compare(arguments, folder):
    from decoding import SHAPES, with_random_weights

    from glassformer.model.devices import has_fast_bf16

    line, model = sys.argv, arguments.model
    if model in SHAPES:
        line = [with_random_weights(model, folder / "hf") if x == model else x for x in line]
    sides = SIDES if has_fast_bf16(torch.device(arguments.device)) else SIDES[:2]
    table("Step", "Seconds", "Peak GB", "First loss")
    for side in LORA_SIDES if arguments.lora else sides:
        command = [sys.executable, *line, "--side", side]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        row(side, f"{found['seconds']:.3f}", f"{found['peak'] / 1e9:.2f}", f"{found['loss']:.4f}")


if __name__ == "__main__":
    main()
