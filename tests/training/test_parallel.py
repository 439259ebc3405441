"""Two processes over gloo, on loopback, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from glassformer import Workload, resume, train
from glassformer.config.presets import PRESETS
from glassformer.costing.job import Job
from glassformer.costing.states import states_of

WAYS = [(kind, way) for kind in ("text", "pairs") for way in ("ddp", "fsdp")]


def options_for(folder, kind, way):
    """A batch and widths that two processes cannot divide evenly, in micro-batches."""
    data = (
        {"files": str(folder / "book.txt")}
        if kind == "text"
        else {"pairs": str(folder / "pairs.tsv")}
    )
    changes = {"d_model": 16, "d_ff": 21, "n_layers": 2, "vocab_size": 271, "precision": "fp32"}
    changes |= {"dropout": 0, "accumulation": 2, "parallelism": way, "clip": 1}
    changes |= {"eps": 1e-6}  # or Adam magnifies the rounding of a gradient that is almost zero
    return data | {"steps": 8, "batch": 7, "changes": changes, "device": "cpu", "progress": False}


def test_two_processes_match_one_resume_on_one_and_hold_what_cost_says(book, table, tmp_path):
    jobs = {f"{kind}-{way}": options_for(tmp_path, kind, way) for kind, way in WAYS}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    worker = [Path(__file__).with_name("parallel_worker.py"), tmp_path, json.dumps(jobs)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(
        launcher + worker, env=os.environ | loopback, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    for name, options in jobs.items():
        alone = train(out=tmp_path / f"{name}-alone", **options)
        resume(tmp_path / f"{name}-stopped", progress=False)
        expected = load_file(alone.folder / "model.safetensors")
        for folder in (name, f"{name}-stopped"):
            assert_close(
                load_file(tmp_path / folder / "model.safetensors"), expected, atol=1e-5, rtol=0
            )

    config = PRESETS["tiny-transformer"].replace(vocab_size=51, d_ff=21)
    first, second = (json.loads((tmp_path / f"held-{n}.json").read_text()) for n in (0, 1))
    for way, sharding in {"ddp": "ddp", "fsdp": "zero3"}.items():
        job = Job(config, Workload(optimizer="muon"), gpus=2, sharding=sharding)
        assert first[way] == states_of(job).bytes_by_kind()
        assert second[way] == pytest.approx(
            first[way], rel=0.01
        )  # it has the odd rows' lesser half
