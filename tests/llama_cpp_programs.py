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


def _run(program, model, *options, text=""):
    command = [program, "-m", model, "--no-escape", *map(str, options)]
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def tokenize(model, text):
    return json.loads(_run("llama-tokenize", model, "--stdin", "--ids", "--log-disable", text=text))


def complete(model, prompt, n_tokens, chat=False):
    mode = ["--jinja", "-cnv", "-st"] if chat else ["-no-cnv", "--no-display-prompt"]
    options = ["-p", prompt, "-n", n_tokens, "--temp", 0, *mode, *_EXACT]
    for _ in range(3):  # on a busy machine it may exit before its printing thread has finished
        if (text := _run("llama-completion", model, *options)).endswith("\n\n"):
            break
    return text


def log_of_sampling(model):
    """What llama.cpp says of its sampler, when no flag sets any part of that."""
    command = ["llama-completion", "-m", model, "-p", "Hello", "-n", "8", "-no-cnv", *_EXACT]
    return subprocess.run(command, capture_output=True, timeout=120).stderr.decode(errors="replace")


def last_logits(model, prompt):
    folder = model.with_suffix(".logits")
    _run(
        "llama-debug", model, "-p", prompt, "--save-logits", "--logits-output-dir", folder, *_EXACT
    )
    return torch.from_numpy(np.fromfile(folder / f"llamacpp-{model.stem}.bin", np.float32))
