"""Every command speaks Chinese, and what programs read stays English.

The data is Chinese, so any English in the output is the product's own.
"""

import io
import json
import random
import re
import sys

import pytest
import typer.main
from rich.cells import cell_len

import glassformer
from glassformer.cli.main import COMMANDS, build_app
from glassformer.language import speaking
from glassformer.training.folder import RunFolder

TINY = ["--steps", "3", "--set", "d_model=16", "--set", "n_layers=1", "--set", "precision=fp32"]
EDIT = "import torch\ndef edit(model):\n    model.decoder.norm = torch.nn.LayerNorm(16)\n"


def english_in(text):
    """Two words in a row, apart from commands, options, settings and names of files."""
    text = re.sub(r"glassformer \w+|`[^`]*`|--[\w-]+( [\w./]+)?|\S*[=/_]\S*", "", text)
    return re.findall(r"\b[A-Za-z][a-z]+,? [a-z]{2,}\b", text)


def test_english_is_recognised():
    assert english_in("损失 3.2 Nothing is left out. --set rate=1") == ["Nothing is", "left out"]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """Untidy files, so that there is much to report."""
    folder, dice = tmp_path_factory.mktemp("zh"), random.Random(0)
    lines = ["".join(dice.choices("春江花月夜山水风云", k=dice.randint(3, 7))) for _ in range(120)]
    chats = [{"prompt": x, "completion": x[::-1], "备注": "无", "编号": 1} for x in lines[:20]]
    choices = [{"prompt": x, "chosen": x[:2], "rejected": x[-2:]} for x in lines[:20]]
    (folder / "书").mkdir()
    files = {
        "书/诗.json": json.dumps([{"题": "诗", "正文": x * 4} for x in lines]),
        "书/.草稿": "草",
        "句对.tsv": "".join(f"{x}\t{x[::-1]}\t某人\n" for x in lines) + "孤\t\t某人\n",
        "对话.jsonl": "\n".join(map(json.dumps, [*chats, {"prompt": "问", "completion": ""}])),
        "偏好.jsonl": "\n".join(map(json.dumps, choices)),
        "短.txt": "短",
        "edit.py": EDIT,
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "旧.txt").write_text("白日依山尽，黄河入海流。\n" * 3, encoding="gb18030")
    return folder


@pytest.fixture(autouse=True)
def at_desk(desk, monkeypatch):
    monkeypatch.chdir(desk)


def test_every_command_takes_a_language():
    group = typer.main.get_command(build_app([]))
    for name in COMMANDS:
        assert "lang" in [option.name for option in group.commands[name].params], name


def test_no_english_is_left_in_a_run(cli, monkeypatch, desk):
    runs = [
        ["train", "书", "--preview"],
        ["train", "--pairs", "句对.tsv", "--preview", *TINY],
        ["train", "书", "--out", "写", *TINY, "--seq", "64"],
        ["train", "--resume", "写"],
        ["train", "--pairs", "句对.tsv", "--out", "译", *TINY, "--edit", "edit.py"],
        ["train", "对话.jsonl", "--from", "写", "--lora", "2", "--out", "聊", "--steps", "2"],
        ["eval", "写", "偏好.jsonl"],
        ["train", "书", "--out", "组", *TINY, "--vary", "seed=0,1"],
        ["compare", "组", "写"],
        ["eval", "写", "旧.txt"],
        ["eval", "聊", "对话.jsonl", "--generate", "--max-tokens", "1"],
        ["eval", "译", "--pairs", "句对.tsv", "--edit", "edit.py", "--max-tokens", "1"],
        ["generate", "写", "春江" * 200, "--max-tokens", "1"],
        ["translate", "译", "旧.txt", "--edit", "edit.py", "--max-tokens", "1"],
        ["chat", "写", "--max-tokens", "1"],
        ["export", "聊", "--to", "peft", "--out", "出"],
        ["heads", "写", "--text", "春江"],
        ["cost", "写", "--html", "页.html"],
        ["explain", "写", "--text", "春江"],
    ]
    piped = io.BufferedReader(io.BytesIO("春江\n".encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    monkeypatch.setattr("glassformer.render.training._SECONDS_BETWEEN_LINES", -1)
    for words in runs:
        result = cli(*words, "--lang", "ZH")
        assert result.status == 0, result.err
        assert re.search("[，。：]", result.err + result.out), words
        assert not english_in(result.err + result.out), words
        if plan := re.findall(r"^(?:模型|步数|优化器|正则化|运行方式)： +", result.err, re.M):
            assert len(plan) == 5 and len(set(map(cell_len, plan))) == 1

    saved = json.loads((desk / "聊" / "recipe.json").read_text(encoding="utf-8"))
    assert saved["summary"]["sample"].startswith("Prompt: ")
    assert "validation" in (desk / "聊" / "loss.svg").read_text(encoding="utf-8")
    run = glassformer.resume("聊", lang="zh")
    assert "损失（每词元 nat）</text>" in run._repr_html_() and "微调后：" in repr(run)
    assert run.to_dict() == glassformer.resume("聊").to_dict()
    assert "already finished" in cli("train", "--resume", "聊").out


def test_the_command_that_resumes_keeps_the_language(tmp_path):
    folder = RunFolder(tmp_path)
    assert "--lang" not in folder.stored_resume_command
    with speaking("zh"):
        assert folder.stored_resume_command.endswith(" --lang zh")


def test_json_is_the_same_in_both_languages(cli):
    english, chinese = (
        cli("train", "书", "--preview", "--json", "--lang", x) for x in ("en", "zh")
    )
    assert chinese.out == english.out
    assert "the field '题'" in json.loads(chinese.out)["left_out"]


def test_python_shows_the_language_that_was_asked_for(chat_model):
    shown, notes = glassformer.preview("书", progress=False, lang="zh"), []
    assert "字段 '题'" in repr(shown) and "保留了 120 篇文档" in shown._repr_html_()
    assert "120 documents kept" in repr(glassformer.preview("书", progress=False))
    session = glassformer.chat(chat_model, max_tokens=1, seed=0, note=notes.append, lang="zh")
    session.say("你好")  # long after the call that chose the language
    assert notes == ["回答在 1 个词元（--max-tokens）处被截断。"]
    with pytest.raises(glassformer.UserError, match="找不到文件或文件夹"):
        glassformer.train("无.txt", out="无", lang="zh")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train 无.txt --out 新", "找不到文件或文件夹 无.txt。"),
        ("train 短.txt --out 新", "请提供更多文本"),
        ("train 旧.txt --out 句对.tsv", "句对.tsv 是文件"),
        ("train 书 --out 新 --set n_layer=2", "未知的设置：'n_layer'。你是不是想写 'n_layers'？"),
        ("train --pairs 句对.tsv --columns 1,9 --preview", "未知的列：'9'"),
        ("train --pairs 旧.txt --preview", "里没有两列"),
        ("cost tiny-gpt --set n_heads=7", "必须能被 n_heads（7）整除"),
        ("cost tiny-gpt --set d_model=宽", "d_model 必须是整数，不能是 '宽'。"),
        ("generate tiny-gpt 春", "只有结构，没有权重"),
        ("generate 书 春", "不是模型文件夹"),
    ],
)
def test_common_mistakes(cli, words, expected):
    result = cli(*words.split(), "--lang", "zh")
    assert result.status == 2
    assert expected in result.err
    assert not english_in(result.err)
