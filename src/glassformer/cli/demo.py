"""glassformer demo"""

from pathlib import Path
from typing import Annotated

import typer

from glassformer.cli import options
from glassformer.language import as_language
from glassformer.phrases import say


def command(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the data, the models and the page go.")
    ] = Path("glassformer-demo"),
    seconds: Annotated[float, typer.Option(min=1, help="Of training, in all.")] = 32,
    device: options.Device = None,
    lang: options.Lang = "en",
) -> None:
    """Train, run, cost and explain two small models, in under a minute and with no download."""
    from glassformer.api import demo
    from glassformer.api.cost import cost
    from glassformer.api.explain import explain
    from glassformer.api.generate import generate
    from glassformer.api.train import train
    from glassformer.api.translate import translate
    from glassformer.render.cost.terminal import show_check
    from glassformer.render.terminal import printable, show_heading

    text, pairs = demo.write_data(out)
    writer, dates, page = out / "writer", out / "dates", out / "explain.html"
    minutes = seconds / 60

    show_heading(say("1. Train a language model on Python's own manual"))
    trained = train(text, out=writer, minutes=0.7 * minutes, device=device, overwrite=True)
    assert trained is not None
    print(say("Validation loss: {loss:.3f} nats a byte.", loss=trained.nats_per_byte))

    show_heading(say("2. Let it write"))
    written = generate(writer, demo.PROMPTS, max_tokens=60, temperature=0.7, seed=0, device=device)
    for completion in written.completions:
        print(printable(completion.prompt + completion.text), end="\n\n")

    show_heading(say("3. Predict its cost, and check that against a real step"))
    feed = trained.recipe.feed
    show_check(cost(writer, batch=feed.batch, seq=feed.seq, verify=True), lang)

    show_heading(say("4. Train a translator, from written dates to ISO dates"))
    train(pairs=pairs, out=dates, minutes=0.3 * minutes, device=device, overwrite=True)
    translations = translate(dates, demo.DATES, device=device)
    for source, iso in zip(demo.DATES, translations, strict=True):
        print(f"{source:>26}  →  {printable(iso)}")

    show_heading(say("5. Explain the language model"))
    explain(writer, demo.PROMPTS[0], device=device, lang=as_language(lang)).save_html(page)
    print(say("Open {page} to follow its numbers, step by step.\n", page=page))
    print(say('Next: glassformer generate {writer} "A class"', writer=writer))
    print(say("      glassformer train YOUR_TEXT.txt --out m --minutes 2"))
