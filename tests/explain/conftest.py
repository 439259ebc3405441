import random
import shutil

import pytest
import torch

from glassformer.api.explain import explain
from glassformer.config.mechanisms import Experts, Latent, LinearAttention
from glassformer.config.model import ModelConfig
from glassformer.config.optimizer import OptimizerConfig
from glassformer.config.workload import Workload
from glassformer.model import Transformer
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner
from glassformer.store.bundle import Bundle
from glassformer.text.bpe import train_tokenizer

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
START_AFRESH = """() => {
    if (!window.takeData) return; // a page with no script has nothing to forget
    takeData(JSON.parse(document.getElementById("data").textContent));
    [state.wishes, cursor, drawn.place] = [{}, null, null];
    document.activeElement.blur();
    history.replaceState(null, "", "#?");
    scrollTo(0, 0);
}"""


@pytest.fixture(scope="module")
def playwright():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def tab(playwright):
    """One for a whole module, since each costs a second."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
    tab = browser.new_page()
    tab.set_default_timeout(20_000)
    yield tab
    browser.close()


@pytest.fixture
def show(tab, tmp_path_factory):
    """Opens a page from a file. The test fails if that logs anything, or asks for anything else."""
    folder, trouble = tmp_path_factory.getbasetemp(), []
    listeners = {
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(error.stack),
        "request": lambda sent: sent.url.startswith(folder.as_uri()) or trouble.append(sent.url),
    }

    def open_page(html, address="", width=1280):
        path = folder / f"{hash(html):x}.html"
        path.write_text(html, encoding="utf-8")
        if tab.url.startswith(path.as_uri()):  # it stays open, which is far quicker than loading
            tab.evaluate(START_AFRESH)
        if tab.viewport_size["width"] != width:
            tab.set_viewport_size({"width": width, "height": 720})
        tab.goto(f"{path.as_uri()}#{address}")
        return tab

    for event in listeners.items():
        tab.on(*event)
    yield open_page
    for event in listeners.items():
        tab.remove_listener(*event)
    assert not trouble


@pytest.fixture(scope="session")
def walkthrough():
    return explain(device="cpu")


@pytest.fixture(scope="session")
def hybrid():
    """Linear attention in layer 0 and latent attention in layer 1, each beside its experts."""
    config = ModelConfig(19, 8, 2, 2, 12, 16, head_dim=6).replace(
        linear_attention=LinearAttention(1, 4, d_key=3, d_value=5, softmax_layers=(1,)),
        latent=Latent(query_rank=7, rank=5, d_rotary=2, d_value=3),
        experts=Experts(6, 2, 10, shared=1, scoring="sigmoid", choice_bias=True, scale=2.5),
        sinks=True,
        parallel=True,
        logit_cap=2,
        attention_scale=0.3,
    )
    return explain(config, "one two three two four", device="cpu")


@pytest.fixture(scope="session")
def masked():
    return explain("tiny-bert", device="cpu")


@pytest.fixture(scope="session")
def reverser():
    """A translator that has learned to write four letters backwards."""
    torch.manual_seed(0)
    dice = random.Random(0)
    tokenizer = train_tokenizer(["a"], 257, end_sources=True)
    config = ModelConfig(257, 32, 1, 1, 32, 16, n_encoder_layers=1, positions="learned")
    model = Transformer(config.replace(qk_norm=True))  # so that no attention saturates early
    # With one head, and an encoder that mixes nothing, a letter can only be read where it stands.
    model.encoder.blocks[0].attention.out.weight.requires_grad_(False).zero_()
    learner = Learner(model, Workload(), OptimizerConfig(rate=0.004))
    for _ in range(200):
        words = ["".join(dice.choices("abcdefgh", k=4)) for _ in range(32)]
        labels = torch.tensor(tokenizer.encode_targets([word[::-1] for word in words]))
        ids = labels.roll(1, dims=1)  # the end token also starts
        learner.step([Batch(ids, labels, torch.tensor(tokenizer.encode_sources(words)))])
    return Bundle(learner.model.eval(), tokenizer)
