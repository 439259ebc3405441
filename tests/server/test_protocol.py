"""The real `openai` client, against `generate`, `chat` and the model's own forward pass."""

import copy
from dataclasses import replace

import openai
import pytest
import torch
from decode.conftest import ScriptedEngine, make_bundle
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params

import glassformer
from glassformer.server import choices
from glassformer.server.requests import ChatRequest, CompletionRequest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as `openai` calls /v1/completions

QUIET = {"note": lambda message: None}
HELLO = [{"role": "user", "content": "Once upon 从前"}]


def complete(served, prompt="Once upon", **fields):
    return served.client.completions.create(model="any name", prompt=prompt, **fields)


def converse(served, messages=HELLO, **fields):
    return served.client.chat.completions.create(model="../x", messages=messages, **fields)


def test_any_name_means_the_one_model(served):
    [listed] = served.client.models.list()
    assert listed.id == "Transformer" and served.client.models.retrieve("gpt-4o") == listed


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"seed": 2, "top_p": 0.8}, {"seed": 3, "stop": ["a", "猫"]}],
)
def test_completions_equal_generate_whole_and_streamed(served, settings):
    prompts, settings = ["Once upon a time", "从前"], settings | {"max_tokens": 24}
    expected = glassformer.generate(served.model, [p for p in prompts for _ in "12"], **settings)
    reasons = [each.ending for each in expected]
    reply = complete(served, prompts, n=2, **settings)
    Completion.model_validate(reply.to_dict(), strict=True)
    assert [choice.text for choice in reply.choices] == [each.text for each in expected]
    assert [choice.finish_reason for choice in reply.choices] == reasons
    assert ("stop" in reasons) == ("stop" in settings)
    ids = list(map(served.model.tokenizer.encode_prompt, prompts))
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in expected)

    counted = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = complete(served, ids, n=2, **counted, **settings)
    assert (last.choices, last.usage) == ([], reply.usage)
    for whole in reply.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert "".join(piece.text for piece in own) == whole.text
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [whole.finish_reason]


@pytest.mark.parametrize("max_logits", [0, choices.MAX_LOGITS])
def test_echoed_log_probabilities_are_those_of_a_forward_pass(served, monkeypatch, max_logits):
    monkeypatch.setattr(choices, "MAX_LOGITS", max_logits)
    tokenizer = served.model.tokenizer
    prompt = f"Once é{tokenizer.pieces([tokenizer.end_id])[0]} the 猫"
    written = glassformer.generate(served.model, prompt, max_tokens=5, seed=0)
    ids = tokenizer.encode_prompt(prompt) + written.token_ids
    with torch.no_grad():
        expected = served.model.model(torch.tensor([ids]))[0, :-1].log_softmax(-1)
    [choice] = complete(served, prompt, max_tokens=5, seed=0, echo=True, logprobs=3).choices
    found = choice.logprobs
    assert choice.text == prompt + written.text
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert found.token_logprobs[1:] == pytest.approx(chosen, abs=1e-4)
    for token, top, row in zip(found.tokens[1:], found.top_logprobs[1:], expected, strict=True):
        assert list(top.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert token in top
    assert "bytes:\\xc3" in found.tokens and found.text_offset[-5] == len(prompt)
    for token, offset in list(zip(found.tokens, found.text_offset, strict=True))[:-5]:
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)

    [scored] = complete(served, ids, max_tokens=0, echo=True, logprobs=0).choices
    assert scored.logprobs.token_logprobs[1:] == pytest.approx(chosen, abs=1e-4)
    assert (scored.text, scored.finish_reason) == (tokenizer.decode(ids), "length")


def test_a_folder_in_16_bits_writes_and_scores_as_it_does_in_fp32(serving, served, tmp_path):
    narrow = replace(served.model, model=copy.deepcopy(served.model.model).bfloat16())
    glassformer.save(narrow, tmp_path / "m")
    settings = {"max_tokens": 4, "temperature": 0, "echo": True, "logprobs": 0}
    with serving(tmp_path / "m") as stored, serving(glassformer.load(tmp_path / "m")) as wide:
        found, expected = (complete(x, **settings).choices[0].logprobs for x in (stored, wide))
    assert found.token_logprobs[1:] == pytest.approx(expected.token_logprobs[1:], abs=1e-4)


def test_chat_equals_chat_with_text_parts_and_log_probabilities(serving, chat_model):
    said = [("system", "Be brief."), ("user", "a\n<|im_end|>"), ("assistant", "b"), ("user", "猫")]
    messages = [{"role": role, "content": text} for role, text in said]
    [expected] = glassformer.chat(chat_model, messages, logprobs=2, max_tokens=12, seed=5, **QUIET)
    messages[0]["role"] = "developer"
    messages[1]["content"] = [{"type": "text", "text": text} for text in ("a", "<|im_end|>")]
    messages[2] |= {"refusal": None, "tool_calls": None, "annotations": []}
    settings = {"max_completion_tokens": 12, "seed": 5, "logprobs": True, "top_logprobs": 2}
    with serving(chat_model) as served:
        reply = converse(served, messages, **settings)
        chunks = list(converse(served, messages, stream=True, **settings))
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    assert all(ChatCompletionChunk.model_validate(x.to_dict(), strict=True) for x in chunks)
    [choice], pieces = reply.choices, [chunk.choices[0] for chunk in chunks]
    assert choice.message.content == "".join(x.delta.content for x in pieces) == expected.text
    assert pieces[0].delta.role == "assistant" and pieces[-1].finish_reason == "length"
    assert [x for piece in pieces for x in piece.logprobs.content] == choice.logprobs.content
    assert [(x.bytes, x.logprob, x.top_logprobs[1].bytes) for x in choice.logprobs.content] == [
        (x.bytes, x.logprob, x.top_logprobs[1].bytes) for x in expected.logprobs
    ]


def test_an_empty_thought_is_dropped_and_an_end_token_stops(serving, chat_model, monkeypatch):
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}<think>\n\n</think>\n\n"
        "{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    bundle = glassformer.load(chat_model)
    bundle.tokenizer = replace(bundle.tokenizer, chat_template=template)
    script = bundle.tokenizer.encode_prompt("<think>\n\n</think>\n\nHi 猫<|im_end|>")
    engine = ScriptedEngine(bundle.model.config, script * 2)
    monkeypatch.setattr(choices, "engine_for", lambda *arguments: engine)
    with serving(bundle) as served:
        pieces = [chunk.choices[0] for chunk in converse(served, stream=True)]
        [whole] = converse(served).choices
    assert "".join(piece.delta.content for piece in pieces) == whole.message.content == "Hi 猫"
    assert pieces[-1].finish_reason == whole.finish_reason == "stop"


def test_a_model_without_a_template_converses_as_in_chat_and_says_so_once(served):
    expected = glassformer.chat(served.model, HELLO, max_tokens=8, seed=1, **QUIET).text
    for _ in range(2):
        assert converse(served, max_tokens=8, seed=1).choices[0].message.content == expected
    assert sum("no chat template" in note for note in served.notes) == 1


def test_a_message_that_the_template_would_drop_is_refused(serving, served):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    tokenizer = replace(served.model.tokenizer, chat_template=template)
    with serving(replace(served.model, tokenizer=tokenizer)) as deaf:
        assert converse(deaf, max_tokens=1).choices
        with pytest.raises(openai.BadRequestError, match="system messages"):
            converse(deaf, [{"role": "system", "content": "Be brief."}, *HELLO])


def test_a_translator_takes_the_prompt_or_the_last_message_as_its_source(serving):
    with serving(make_bundle(encoder=True)) as served:
        expected = glassformer.generate(served.model, HELLO[0]["content"], max_tokens=9).text
        assert complete(served, HELLO[0]["content"], max_tokens=9).choices[0].text == expected
        assert converse(served, HELLO * 2, max_tokens=9).choices[0].message.content == expected
        with pytest.raises(openai.BadRequestError, match="no instructions"):
            converse(served, [{"role": "system", "content": "Be brief."}, *HELLO])
        with pytest.raises(openai.BadRequestError, match="echo"):
            complete(served, echo=True)


@pytest.mark.parametrize("how", ["edit", "quantize"])
def test_a_changed_or_quantized_model_writes_as_in_generate(serving, served, how):
    def noisy(model):
        model.decoder.blocks[0].ffn.register_forward_hook(lambda _, __, y: y + torch.randn_like(y))

    options = {"edit": noisy} if how == "edit" else {"quantize": "int8"}
    settings = {"max_tokens": 6, "seed": 4, "logprobs": 0}
    [expected] = glassformer.generate(served.model, "Once upon", **settings, **options, **QUIET)
    with serving(served.model, **options) as changed:
        for _ in range(2):
            found = complete(changed, **settings).choices[0].logprobs.token_logprobs
            assert found == [each.logprob for each in expected.logprobs]
    assert found != complete(served, **settings).choices[0].logprobs.token_logprobs


@pytest.mark.parametrize(
    ("path", "request_type", "theirs"),
    [
        ("/v1/completions", CompletionRequest, completion_create_params),
        ("/v1/chat/completions", ChatRequest, chat_create_params),
    ],
)
def test_each_of_openais_fields_is_read_or_refused_by_name(served, path, request_type, theirs):
    body = {"max_tokens": 1} | ({"messages": HELLO} if "chat" in path else {"prompt": "a"})
    names = theirs.CompletionCreateParamsStreaming.__annotations__.keys()
    assert served.send(path, dict.fromkeys(names) | body)[0] == 200
    idle = {name: values[0] for name, values in request_type.neutral.items()}
    assert idle.keys() <= names and served.send(path, body | idle)[0] == 200
    for name in names - request_type.model_fields.keys():
        status, reply = served.send(path, body | {name: 2})
        assert (status, reply["error"]["param"]) == (400, name)
        assert name in reply["error"]["message"]


def test_bad_and_oversized_requests_get_clear_errors(served):
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    cases = [
        ("{", "not JSON"),
        (b'{"prompt": "\xff"}', "not JSON"),
        ("[]", "JSON object"),
        ("[" * 5_000, "nested too deeply"),
        ({}, "needs 'prompt'"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"prompt": "\ude00"}, "surrogate"),
        ({"prompt": []}, "'prompt'"),
        ({"prompt": [1, "a"]}, "list of token ids"),
        ({"prompt": [True]}, "list of token ids"),
        ({"prompt": [-1]}, "no token -1"),
        ({"prompt": [10**30]}, "no token 1000"),
        ({"prompt": [1] * 201}, "201 tokens"),
        ({"prompt": "a" * 20_000}, "20,000 characters"),
        ({"prompt": "a", "temperature": float("nan")}, "finite"),
        ({"prompt": "a", "temperature": "1"}, "'temperature'"),
        ({"prompt": "a", "stop": [""]}, "'stop[0]'"),
        ({"prompt": "a", "max_tokens": 10**9}, "131072"),
        ({"prompt": "a", "n": 129}, "128"),
        ({"prompt": "a", "n": 128, "max_tokens": 10_000}, "limit is 1,048,576"),
        ({"prompt": "a", "logprobs": 100, "max_tokens": 20_000}, "log-probabilities"),
        ({"prompt": "a", "stream_options": {"other": 1}}, "'stream_options.other'"),
        ({"messages": []}, "'messages'"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'messages[0].role'"),
        ({"messages": [{"role": "user", "content": [picture]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "猫é" * 200}]}, "at most 200"),
        ({"messages": HELLO, "top_logprobs": 2}, "needs 'logprobs'"),
        ({"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}}, "not support"),
        ({"messages": HELLO, "chat_template_kwargs": {"enable_thinking": True}}, "template has no"),
    ]
    for body, words in cases:
        path = "/v1/chat/completions" if "messages" in str(body) else "/v1/completions"
        status, reply = served.send(path, body)
        assert status == 400 and words in reply["error"]["message"], (body, reply)
        assert reply["error"].keys() == {"message", "type", "param", "code"}
    for path, status in {"/v1/embeddings": 404, "/v1/models": 405}.items():
        found, reply = served.send(path, {})
        assert found == status and "/v1/completions" in reply["error"]["message"]
