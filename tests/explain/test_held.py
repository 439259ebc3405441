"""One model, opened once and explained many times, as the live page does."""

import numpy as np
import pytest
import torch

from glassformer import UserError, explain
from glassformer.api.explain import hold


def test_a_held_model_gives_the_same_lesson_and_is_not_trained_by_it():
    held = hold("walkthrough", "cpu", None)
    before = {name: x.clone() for name, x in held.model.state_dict().items()}
    whole, quick, fresh = explain(held), explain(held, chapters=()), explain("walkthrough")

    assert whole.to_dict() == fresh.to_dict()
    assert all(torch.equal(x, before[name]) for name, x in held.model.state_dict().items())
    assert all(np.array_equal(quick[name], fresh[name]) for name in fresh)
    assert quick.training is None and quick.lens is None and not quick.check.passed


def test_an_unknown_chapter_is_refused():
    with pytest.raises(UserError, match="no chapter 'lense'"):
        explain(chapters=["lense"])
