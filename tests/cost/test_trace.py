"""Traces without data, against the formulas for stock models and real steps for changed ones."""

from dataclasses import replace

import pytest
import torch
from cost.random_jobs import own_job

from glassformer.costing.figures import predict
from glassformer.model.blank import blank_model
from glassformer.verify.trace import peak_bytes

PEAK = "memory.peak_bytes"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_peak_for_training_is_the_formulas(device):
    job = replace(own_job(5, scale=16, device=device), gpus=2)
    state = torch.get_rng_state()
    peak = peak_bytes(blank_model(job.config), job.workload, processes=2)
    assert peak == pytest.approx(predict(job)[PEAK], rel=0.01)
    assert torch.equal(state, torch.get_rng_state())
