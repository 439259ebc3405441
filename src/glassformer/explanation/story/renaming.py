"""The walkthrough's target in the reader's language. Its ids are fixed, so no number changes."""

from dataclasses import replace

from glassformer.explanation.records import LessonNote, Tokens, Trace
from glassformer.explanation.story.sentences import wording
from glassformer.explanation.tokens.chapter import tokenize_slowly
from glassformer.language import LANGUAGES, Language


def renamed(trace: Trace, language: Language) -> Trace:
    """Any other trace is of a text that the model really read, and stays as it is."""
    example, target = trace.example, wording(language)["samples"]["target"]
    if LessonNote("named_ids") not in trace.notes or example.target in (None, target):
        return trace
    samples = (wording(other)["samples"]["target"].split() for other in LANGUAGES)
    words = {old: new for olds in samples for old, new in zip(olds, target.split(), strict=True)}

    def name(old: str) -> str:
        return words.get(old, old)

    inputs, labels = (
        Tokens(ids, [*map(name, old)]) for ids, old in (example.inputs, example.labels)
    )
    target = " ".join(map(name, str(example.target).split()))  # a reader may have written another
    example = replace(example, target=target, inputs=inputs, labels=labels)
    choosing, beam = trace.choosing, trace.beam
    if beam:
        steps = [[branch._replace(name=name(branch.name)) for branch in x] for x in beam.steps]
        found = [x._replace(text=" ".join(map(name, x.text.split()))) for x in beam.translations]
        beam = replace(beam, steps=steps, translations=found)
    return replace(
        trace,
        example=example,
        token_names={token: name(old) for token, old in trace.token_names.items()},
        tokenizing=trace.tokenizing and tokenize_slowly(None, example, 0),
        choosing=choosing and replace(choosing, names=[*map(name, choosing.names)]),
        beam=beam,
    )
