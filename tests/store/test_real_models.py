"""Real pretrained weights against transformers. Each model is loaded once, since that is slow."""

import subprocess
import sys

import llama_cpp_programs as llama_cpp
import pytest
import torch
import transformers
from twins import AWKWARD, assert_continues_alike, assert_same_gradients, auto_class, greedy

from glassformer import UserError, export, load, translate
from glassformer.store.locate import locate
from glassformer.text.chat import encode_chat

pytestmark = pytest.mark.download

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BART = "facebook/bart-large-cnn"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def downloaded(name):
    try:
        location = locate(name)
        weights = location.file("model.safetensors")
    except UserError as error:
        pytest.skip(str(error))
    if weights is None:
        pytest.skip(f"cannot download {name}")
    return weights.parent


def open_both(name, is_lossless=True):
    folder, ours = downloaded(name), load(name, "cpu")
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in AWKWARD:
        ids = ours.tokenizer.encode_prompt(text)
        assert ids == tokenizer(text).input_ids
        assert ours.tokenizer.decode(ids) == text or not is_lossless
    return ours, kind.from_pretrained(folder, dtype=torch.float32), tokenizer


def test_gpt2():
    ours, theirs, _ = open_both(GPT2)
    prompt = ours.tokenizer.encode_prompt("The quick brown fox, 床前明月光 🙂   and then")
    # Its logits reach 290, where fp32 leaves each model up to 8e-4 from its own exact result.
    assert_continues_alike(ours.model, theirs, prompt, tolerance=2e-3)
    assert_continues_alike(ours.model.double(), theirs.double(), prompt, n_tokens=2, tolerance=1e-9)


def test_smollm2():
    ours, theirs, tokenizer = open_both(SMOLLM2)
    prompt = encode_chat(ours.tokenizer, QUESTION)
    assert prompt == tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert_continues_alike(ours.model, theirs, prompt)


@pytest.mark.slow
def test_bart():
    ours, theirs, _ = open_both(BART)
    source = torch.tensor(ours.tokenizer.encode_sources(AWKWARD[:1]))
    assert_continues_alike(ours.model, theirs, [ours.tokenizer.start_id, 0], source, n_tokens=8)
    # The model's own beam search, but for its length: a whole summary takes half a minute.
    summary = theirs.generate(source, min_length=0, max_length=9)[0].tolist()
    ours.generation = {**ours.generation, "min_length": 0, "max_length": 9}
    assert list(translate(ours, AWKWARD[:1])) == [ours.tokenizer.decode(summary).strip()]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5(name):
    ours, theirs, tokenizer = open_both(name, is_lossless=False)
    gap = "The <extra_id_0> walks."
    assert ours.tokenizer.encode_prompt(gap) == tokenizer(gap).input_ids
    text = "translate English to German: I like it."
    source, start = torch.tensor(ours.tokenizer.encode_sources([text])), [ours.tokenizer.start_id]
    assert_continues_alike(ours.model, theirs, start, source, n_tokens=4)
    assert_same_gradients(ours.model, theirs, source[:, :3], source)
    best = theirs.generate(source, num_beams=2, max_new_tokens=4)[0]
    written = translate(ours, [text], beam=2, max_tokens=4, note=print)
    assert list(written) == [tokenizer.decode(best, skip_special_tokens=True)]


def test_bert():
    ours, theirs, _ = open_both("google-bert/bert-base-uncased", is_lossless=False)
    ids = torch.tensor([ours.tokenizer.encode_prompt("The capital of France is [MASK].")])
    assert_same_gradients(ours.model, theirs, ids)
    assert ours.tokenizer.decode([int(ours.model(ids)[0, -3].argmax())]) == "paris"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_loading_holds_one_copy_of_the_weights_and_imports_no_compiler():
    code = """if True:
        import pathlib, sys
        from glassformer import load
        status = pathlib.Path("/proc/self/status")
        peak = lambda: 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
        before = peak()
        size = sum(x.nbytes for x in load(sys.argv[1], "cpu").model.parameters())
        assert peak() - before < 1.25 * size
        assert not {"torch._dynamo", "transformers"} & set(sys.modules)
    """
    downloaded(SMOLLM2)
    subprocess.run([sys.executable, "-c", code, SMOLLM2], check=True)


@llama_cpp.needed
def test_smollm2_chats_in_llama_cpp(tmp_path):
    downloaded(SMOLLM2)
    ours, path = load(SMOLLM2, "cpu"), tmp_path / "smollm2.gguf"
    assert export(SMOLLM2, "gguf", path).precision == "f16"
    text = " ".join(AWKWARD)
    assert llama_cpp.tokenize(path, text) == ours.tokenizer.encode_prompt(text)
    answer = ours.tokenizer.decode(greedy(ours.model, encode_chat(ours.tokenizer, QUESTION), 7))
    assert "Paris" in answer
    assert answer in llama_cpp.complete(path, QUESTION[0]["content"], 7, chat=True)
    path.unlink()
