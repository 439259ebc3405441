"""A caller's `torch.set_default_dtype`, which many scripts call, changes nothing."""

import pytest
import torch

import glassformer
from glassformer.config.mechanisms import RopeScaling
from glassformer.config.model import ModelConfig
from glassformer.model.positions import RotaryAngles, SinusoidalPositions


def under(dtype, job):
    torch.set_default_dtype(dtype)
    try:
        result = job()
        assert torch.get_default_dtype() == dtype
        return result
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        RopeScaling(4.0, 1.0, 32.0, 100, "yarn"),
        RopeScaling(4.0, original_context=100, kind="dynamic"),
    ],
)
def test_angles(scaling):
    angles = RotaryAngles(ModelConfig(32, 48, 1, 1, 8, 400, rope_scaling=scaling))
    positions = torch.arange(399)[None]

    def tables():
        return torch.cat([*angles(positions), SinusoidalPositions(24)(positions)[:, :, None]])

    assert torch.equal(under(torch.bfloat16, tables), tables())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_training(dtype, tmp_path):
    (book := tmp_path / "book.txt").write_text("A cat sat on a mat, and a dog ran by. " * 60)

    def weights():
        run = glassformer.train(book, out=tmp_path / "m", steps=2, overwrite=True, progress=False)
        return (run.folder / "model.safetensors").read_bytes()

    assert under(dtype, weights) == weights()


def test_the_lesson():
    assert under(torch.bfloat16, glassformer.explain).check.passed


def test_a_measured_step():
    def measured():
        return glassformer.cost("walkthrough", verify=True).to_dict()

    assert under(torch.bfloat16, measured) == measured()
