"""Run the three questions of docs/experiments.md, and write their answers into it and its twin.

python benchmarks/experiments.py [--text FILE] [--docs DIR] [--minutes M] [NAME...]

The commands are read from the page. They take 7.5 minutes, and want a quiet machine.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import glassformer
from glassformer.language import speaking
from glassformer.render.compare.document import summary

ROOT = Path(__file__).parents[1]
PAGES = {"en": "experiments.md", "zh": "experiments.zh.md"}
TOOK = {
    "en": "{runs} runs of {steps:,} steps, in {seconds:.0f} s from start to exit.",
    "zh": "共 {runs} 次训练，每次 {steps:,} 步，从启动到退出用时 {seconds:.0f} 秒。",
}
QUESTION = re.compile(r"```sh\n(glassformer [^`]*)```\n\n<!-- answer: (\w+) -->")


def answer(folder: Path, lang: str, docs: Path, seconds: float) -> str:
    found = glassformer.compare(folder, lang=lang)
    picture = found.save_svg(docs / "images" / f"{folder.name}-{lang}.svg")
    with speaking(lang):
        table, verdict, *sentences = summary(found)
    heading, *rows = ("| " + " | ".join(row.cells) + " |" for row in table)
    rule = "| --- |" + " ---: |" * (len(table[0].cells) - 1)
    took = TOOK[lang].format(
        runs=len(found.runs), steps=found.runs[0].summary.steps, seconds=seconds
    )
    gaps = sentences[: len(found.contrasts)]
    parts = (
        f"**{verdict.text}** {' '.join(gaps)}",
        "\n".join([heading, rule, *rows]),
        f"![{verdict.text}](images/{picture.name})",
        took,
    )
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="positions, norms or optimizers; by default, all")
    parser.add_argument("--text", default=ROOT.parent / "shared" / "data" / "tinyshakespeare.txt")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    parser.add_argument("--minutes", help="in place of the page's, for a trial of this script")
    options = parser.parse_args()
    for command, name in QUESTION.findall((options.docs / PAGES["en"]).read_text("utf-8")):
        if options.names and name not in options.names:
            continue
        words = shlex.split(command.replace("\\\n", " "))
        if options.minutes:
            words[words.index("--minutes") + 1] = options.minutes
        with tempfile.TemporaryDirectory() as desk:
            shutil.copy(options.text, Path(desk, "tinyshakespeare.txt"))
            started = time.monotonic()
            subprocess.run([sys.executable, "-m", *words], cwd=desk, check=True)
            seconds = time.monotonic() - started
            if glassformer.compare(Path(desk, name)).missing:
                sys.exit(f"Not all runs of {name} finished. Try again on a quiet machine.")
            for lang, page in PAGES.items():
                mark = f"<!-- answer: {name} -->\n"
                before, _, rest = (options.docs / page).read_text("utf-8").partition(mark)
                new = answer(Path(desk, name), lang, options.docs, seconds)
                after = rest[rest.index("<!-- end -->") :]
                (options.docs / page).write_text(f"{before}{mark}{new}\n{after}", "utf-8")


if __name__ == "__main__":
    main()
