"""llama.cpp's own programs, as the judges of a GGUF file."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

needed = pytest.mark.skipif(
    not shutil.which("llama-completion"), reason="needs llama.cpp's programs on PATH"
)
# Its cache is f16 by default, which would blur near-ties.
_EXACT = ["-t", "1", "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]


def _run(program, model, *options, text="", is_whole=lambda done: True):
    command = [program, "-m", model, "--no-escape", *map(str, options)]
    for _ in range(30):  # on a busy machine it may exit before its printing thread has finished
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120)
        done.stdout, done.stderr = (x.decode(errors="replace") for x in (done.stdout, done.stderr))
        assert done.returncode == 0, done.stderr[-2000:]
        if is_whole(done):
            break
    return done


def _complete(model, *options):
    def has_timings(done):  # which it prints after the text
        return "total time" in done.stderr

    return _run("llama-completion", model, *options, *_EXACT, is_whole=has_timings)


def tokenize(model, text):
    done = _run("llama-tokenize", model, "--stdin", "--ids", "--log-disable", text=text)
    return json.loads(done.stdout)


def complete(model, prompt, n_tokens, chat=False):
    mode = ["--jinja", "-cnv", "-st"] if chat else ["-no-cnv", "--no-display-prompt"]
    return _complete(model, "-p", prompt, "-n", n_tokens, "--temp", 0, *mode).stdout


def log_of_sampling(model):
    """What llama.cpp says of its sampler, when no flag sets any part of that."""
    return _complete(model, "-p", "Hello", "-n", 8, "-no-cnv").stderr


def last_logits(model, prompt):
    folder = model.with_suffix(".logits")
    _run(
        "llama-debug", model, "-p", prompt, "--save-logits", "--logits-output-dir", folder, *_EXACT
    )
    return torch.from_numpy(np.fromfile(folder / f"llamacpp-{model.stem}.bin", np.float32))
