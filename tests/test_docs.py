"""The docs' examples run, their commands parse, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main

from glassformer import train
from glassformer.cli.main import build_app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README*.md"), ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return [
        code for kind, code in re.findall(r"```(\w*)\n(.*?)```", text, re.S) if kind in language
    ]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """What the examples assume: two files, and a model of each."""
    folder = tmp_path_factory.mktemp("desk")
    lines = [
        f"{who} {does} {n} times"
        for who in ("a dog", "one cat")
        for does in ("runs", "sits")
        for n in range(40)
    ]
    (folder / "book.txt").write_text("\n".join(lines), encoding="utf-8")
    (folder / "pairs.tsv").write_text(
        "".join(f"{line}\t{line.upper()}\n" for line in lines), encoding="utf-8"
    )
    train(folder / "book.txt", out=folder / "m", steps=20, progress=False)
    train(pairs=folder / "pairs.tsv", out=folder / "t", steps=20, progress=False)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, ["python"])], ids=lambda page: page.name
)
def test_the_python_examples_run(page, desk, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(desk, tmp_path / "desk"))
    names = {}
    for code in blocks(page, ["python"]):
        exec(compile(code, page.name, "exec"), names)
    assert len(names) > 1


def commands(page):
    for code in blocks(page, ["sh", ""]):
        for line in code.replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:^|[|/] ?|-m )glassformer (.*)", line):
                yield shlex.split(found[1].split(" > ")[0], comments=True)


@each_page
def test_the_commands_are_understood(page):
    group = typer.main.get_command(build_app([]))
    for name, *arguments in commands(page):
        assert group.commands[name].make_context(name, arguments).params


def test_the_readmes_offline_commands_run(cli, desk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("book.txt", "pairs.tsv"):
        shutil.copy(desk / name, name)
    ran = set()
    for words in commands(ROOT / "README.md"):
        if words[0] == "demo":
            words += ["--seconds", "2"]
        elif "--vary" in words:
            words += ["--steps", "1"]
        elif "--minutes" in words:
            words[words.index("--minutes") + 1] = "0.02"
        if not any("/" in word for word in words):  # a Hub name
            assert cli(*words).status == 0, words
            ran.add(words[0])
    assert ran >= {"demo", "explain", "cost", "train", "generate", "translate", "export"}


def test_the_lesson_on_edits_is_the_same_in_chinese_and_its_commands_run(
    cli, desk, tmp_path, monkeypatch
):
    def code(name):
        found = blocks(ROOT / "docs" / name, ["python", "sh"])
        return [re.sub(r"  # .*", "", block) for block in found]

    assert code("changing.md") == code("changing.zh.md")
    monkeypatch.chdir(tmp_path)
    shutil.copy(desk / "book.txt", "book.txt")
    marked = [block for block in code("changing.md") if block.startswith("# mine.py")]
    Path("mine.py").write_text("\n\n".join(marked), encoding="utf-8")
    for words in commands(ROOT / "docs" / "changing.md"):
        assert cli(*words).status == 0, words
    refused = cli("generate", "with-alibi", "Once")
    assert refused.status == 2
    assert "--edit" in refused.err


def test_both_readmes_give_the_same_commands():
    def bare(page):
        return [
            [word for word in words if word not in ("--lang", "zh")] for words in commands(page)
        ]

    assert bare(ROOT / "README.md") == bare(ROOT / "README.zh.md")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
