import json
from dataclasses import replace

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from glassformer.api.generate import generate, stream
from glassformer.decode.detokenize import Detokenizer
from glassformer.decode.generate import Decoding, DecodingPlan, start_rows
from glassformer.decode.sample import Sampling
from glassformer.errors import UserError
from glassformer.store.folder import save_folder
from glassformer.store.load import load
from glassformer.text.tokenizer import Tokenizer


def run_script(bundle, scripted, script, sampling, prompt="Once"):
    plan, engine = DecodingPlan(bundle, sampling, print), scripted(bundle.model.config, script)
    (row,) = start_rows(plan, [prompt])
    return row, list(Decoding(engine, streaming=True).stream(row)), engine


def test_greedy_tokens_are_those_of_a_loop_with_no_cache_over_a_moving_window(writer):
    window, expected = writer.tokenizer.encode("Once upon"), []
    for _ in range(80):
        window = window[-16:] if len(window) > 32 else window
        with torch.no_grad():
            expected.append(int(writer.model(torch.tensor([window]))[0, -1].argmax()))
        window = [*window, expected[-1]]
    result = generate(writer, "Once upon", max_tokens=80, temperature=0)
    assert result.token_ids == expected
    assert result.text == writer.tokenizer.decode(expected)


def test_the_window_costs_about_one_token_read_for_each_written(writer, scripted):
    row, _, engine = run_script(writer, scripted, [70] * 1000, Sampling(max_tokens=1000))
    assert len(row.new) == 1000
    assert len(engine.fed) < 2000


def test_a_long_prompt_is_read_from_its_end_and_says_so(writer):
    notes, prompt = [], "0123456789" * 5
    long = generate(writer, prompt, max_tokens=5, temperature=0, note=notes.append)
    assert long.token_ids == generate(writer, prompt[-32:], max_tokens=5, temperature=0).token_ids
    assert notes == ["A prompt has 50 tokens. The model reads only the last 32."]


@pytest.mark.parametrize("model", ["writer", "translator"])
def test_a_batch_gives_what_each_prompt_gives_alone(model, request):
    bundle = request.getfixturevalue(model)
    prompts = ["Once upon a time, a small cat", "", "从前", "🦜 never seen: ᚠ"]
    settings = {"max_tokens": 45, "temperature": 0, "repetition_penalty": 1.3}
    alone = [generate(bundle, prompt, **settings)[0] for prompt in prompts]
    assert generate(bundle, prompts, batch=3, **settings).completions == alone


def test_a_seed_repeats_a_text_and_each_prompt_of_a_batch_draws_its_own(writer):
    first, second = generate(writer, ["Once"] * 2, max_tokens=20, seed=1)
    assert first.token_ids != second.token_ids
    assert generate(writer, "Once", max_tokens=20, seed=1)[0] == first
    assert generate(writer, "Once", max_tokens=20, seed=2)[0] != first
    assert "".join(stream(writer, "Once", max_tokens=20, seed=1)) == first.text


@given(text=st.text() | st.just("<|endoftext|> \r\n\t\0 e\u0301 ﬁ 𠮷"))
def test_any_text_encodes_and_decodes_back_to_itself(writer, text):
    assert writer.tokenizer.decode(writer.tokenizer.encode(text)) == text


def test_chinese_streams_in_whole_characters(writer, scripted):
    text = " 床前明月光 🦜  and  spaces"
    ids = writer.tokenizer.encode(text)
    _, pieces, _ = run_script(writer, scripted, ids, Sampling(max_tokens=len(ids)))
    assert "".join(pieces) == text
    assert pieces[:3] == [" ", "床", "前"]


@given(ids=st.lists(st.integers(0, 299), max_size=120))
def test_pieces_join_to_the_whole_text_for_any_tokens(writer, ids):
    detokenizer, text = Detokenizer(writer.tokenizer, writer.tokenizer.encode("前"), ()), ""
    for token in ids:
        detokenizer.add(token)
        text += detokenizer.take()
    assert text + detokenizer.take(final=True) == writer.tokenizer.decode(ids)


def test_no_space_is_lost_where_a_decoder_strips_the_first():
    vocabulary = {"▁Hello": 0, "▁world": 1, "</s>": 2, "<0xE6>": 3, "<0x9C>": 4, "<0x88>": 5}
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    backend.add_special_tokens(["</s>"])
    detokenizer, pieces = Detokenizer(Tokenizer(backend, 2, (2,)), [0, *[3, 4, 5] * 4], ()), []
    for token in [3, 4, 5, 1, 2, 0]:
        detokenizer.add(token)
        pieces.append(detokenizer.take())
    assert pieces == ["", "", "月", " world", "", " Hello"]


@pytest.mark.parametrize(
    ("stop", "text", "ending"),
    [
        ("cat sat", "a cat, a ", "stop"),
        (["mat", "t, a"], "a ca", "stop"),
        ("猫", "a cat, a cat sat. 小", "stop"),
        ("mat!", "a cat, a cat sat. 小猫 mat", "length"),
    ],
)
def test_a_stop_string_is_found_across_tokens_and_never_shown(writer, scripted, stop, text, ending):
    ids = writer.tokenizer.encode("a cat, a cat sat. 小猫 mat")
    row, pieces, _ = run_script(writer, scripted, ids, Sampling(max_tokens=len(ids), stop=stop))
    assert ("".join(pieces), row.ending) == (text, ending)


def test_an_end_token_ends_the_text_unless_it_is_ignored(writer, scripted):
    script = [70, writer.tokenizer.end_id, 71]
    row, _, _ = run_script(writer, scripted, script, Sampling(max_tokens=3))
    assert (row.new, row.ending) == (script[:2], "end")
    row, _, _ = run_script(writer, scripted, script, Sampling(max_tokens=3, ignore_eos=True))
    assert (row.new, row.ending) == (script, "length")


@given(
    key=st.sampled_from(
        ["temperature", "top_k", "min_length", "max_new_tokens", "bad_words_ids", "suppress_tokens"]
    ),
    value=st.sampled_from(["x", -1, [[10**9]], {"a": 1}, [["a"]], float("inf")]),
)
def test_a_models_absurd_settings_are_refused_by_name(translator, key, value):
    bundle = replace(translator, generation={"do_sample": True, key: value})
    with pytest.raises(UserError, match=key):
        generate(bundle, "Once")


def test_a_folders_settings_reach_the_decoder(translator, tmp_path):
    settings = {"do_sample": True, "min_p": 0.3, "renormalize_logits": True}
    save_folder(replace(translator, generation=settings), tmp_path)
    plan = DecodingPlan(load(tmp_path, "cpu"), Sampling(), print)
    assert plan.sampling.min_p == 0.3 and plan.rules.renormalize


def test_a_source_that_is_too_long_is_refused(translator):
    with pytest.raises(UserError, match=r"41 tokens.*at most 32"):
        generate(translator, "0" * 40)


def test_the_command_streams_the_text_that_its_json_holds(cli, folders):
    arguments = ["generate", folders.writer, "[red]Once", "--max-tokens", 40, "--seed", 3]
    record = json.loads(cli(*arguments, "--json").out)
    assert len(record["token_ids"]) == 40
    assert record["decode_tokens_per_second"] > 0
    assert cli(*arguments).out == f"[red]Once{record['text']}\n"


def test_the_command_takes_prompts_from_a_pipe(cli, folders, stdin):
    stdin("One\r\n\r\n从前\r\n".encode())
    out = cli("generate", folders.writer, "--file", "-", "--max-tokens", 2, "--json").out
    assert [each["prompt"] for each in json.loads(out)["completions"]] == ["One", "从前"]


def test_a_typed_backslash_n_stops_at_a_line_end(cli, writer, tmp_path):
    (line_end,) = writer.tokenizer.encode("\n")
    others = [n for n in range(writer.tokenizer.vocab_size) if n != line_end]
    save_folder(replace(writer, generation={"suppress_tokens": others}), tmp_path)
    assert cli("generate", tmp_path, "Once", "--stop", r"\n").out == "Once\n"


def test_the_command_names_a_mistake(cli, folders):
    result = cli("generate", folders.writer, "Once", "--top-p", 90)
    assert (result.status, result.out) == (2, "")
    assert "top_p must be a number from 0 to 1" in result.err


def test_text_stays_text_in_a_notebook(writer):
    assert "&lt;script&gt;" in generate(writer, "<script>", max_tokens=0)._repr_html_()
