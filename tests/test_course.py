"""The course's notebooks run, from the first cell to the last."""

import ast
import json
import random
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
DATA = Path(__file__).parents[2] / "shared" / "data"
NOTEBOOKS = {"en": "course.ipynb", "zh": "course.zh.ipynb"}


def cells(lang, kind):
    notebook = json.loads((DOCS / NOTEBOOKS[lang]).read_text(encoding="utf-8"))
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


def sources(lang, kind="code"):
    return ["".join(cell["source"]) for cell in cells(lang, kind)]


def run_cell(source, names):
    """As Jupyter does, it displays the value of a last line that is an expression."""
    *body, last = ast.parse(source).body
    is_shown = isinstance(last, ast.Expr)
    exec(compile(ast.Module(body if is_shown else [*body, last], []), "cell", "exec"), names)
    value = eval(compile(ast.Expression(last.value), "cell", "eval"), names) if is_shown else None
    return None if value is None else value._repr_html_()


def write_data(is_real):
    """A part of the real files, or made-up ones of the same form."""
    if is_real:
        poems = json.loads((DATA / "tang300.json").read_text(encoding="utf-8"))
        poems, rows = poems[:120], (DATA / "cmn.txt").read_text("utf-8").splitlines()[:3000:10]
    else:
        dice, characters = random.Random(0), "白日依山盡黃河入海流明清風春吹江水"
        lines = ["".join(dice.choices(characters, k=10)) for _ in range(80)]
        poems = [{"paragraphs": [f"{line[:5]}，{line[5:]}。"]} for line in lines]
        rows = [f"Tom has {n} friends.\t汤姆有{n}个朋友。\tmade up" for n in range(200)]
    Path("tang300.json").write_text(json.dumps(poems), encoding="utf-8")
    Path("cmn.txt").write_text("\n".join(rows), encoding="utf-8")


def test_the_notebooks_have_the_same_code_no_outputs_and_links_that_lead_somewhere():
    assert [x.replace('LANG = "en"', 'LANG = "zh"') for x in sources("en")] == sources("zh")
    for lang in NOTEBOOKS:
        assert all(x["outputs"] == [] and not x["execution_count"] for x in cells(lang, "code"))
        links = re.findall(r"\]\((?!https:)(.*?)\)", "".join(sources(lang, "markdown")))
        assert links and all((DOCS / link).is_file() for link in links)


def test_a_missing_file_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"请把 tang300\.json 放到"):
        run_cell(sources("zh")[0], {})


@pytest.mark.parametrize("lang", NOTEBOOKS)
def test_every_cell_runs(lang, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(is_real=lang == "zh" and DATA.is_dir())
    first, *rest = sources(lang)
    names = {}
    run_cell(first, names)
    names["BUDGET"] = {"steps": 2}
    shown = [html for source in rest if (html := run_cell(source, names))]
    assert len(shown) == 8
    assert ("验证损失" if lang == "zh" else "Validation loss") in shown[1]
    assert len(names["ranked"]) == 12
    runs = names["contest"].runs
    assert len(runs) == 6
    assert len({run.summary.parameters for run in runs}) == 1  # the contest is fair
