"""glassformer generate"""

from pathlib import Path
from typing import Annotated

import typer

from glassformer.cli import decoding
from glassformer.cli.options import Device, Edit, Encoding, Json, Lang, Model, print_json
from glassformer.decode.defaults import BATCH
from glassformer.errors import UserError
from glassformer.render.terminal import show_note


def command(
    model: Model,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(help="The text to continue. Several are a batch.", metavar="PROMPT..."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="A file with a prompt on each line; - is standard input.")
    ] = None,
    max_tokens: decoding.MaxTokens = None,
    temperature: decoding.Temperature = None,
    top_k: decoding.TopK = None,
    top_p: decoding.TopP = None,
    min_p: decoding.MinP = None,
    repetition_penalty: decoding.RepetitionPenalty = None,
    stop: decoding.Stop = None,
    seed: decoding.Seed = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on after an end token.")
    ] = False,
    logprobs: decoding.Logprobs = None,
    batch: decoding.Batch = BATCH,
    edit: Edit = None,
    quantize: decoding.Quantize = None,
    encoding: Encoding = None,
    device: Device = None,
    lang: Lang = "en",
    as_json: Json = False,
) -> None:
    """Continue a prompt as it is given, with no chat template."""
    from glassformer.decode.sample import Sampling

    decoding.require_json(logprobs, as_json)
    stop = decoding.stop_strings(stop)
    sampling = Sampling.among(locals())
    prompts = [*(prompts or []), *(_read_prompts(file, encoding) if file else [])] or [""]

    from glassformer.api.generate import complete, complete_in_pieces
    from glassformer.decode.engines import load_to_decode

    bundle, write = load_to_decode(model, device, quantize, edit), decoding.text_writer()
    continues = not bundle.model.config.has_encoder
    if len(prompts) == 1 and not as_json:
        pieces = complete_in_pieces(bundle, prompts[0], sampling, quantize, show_note)
        write(prompts[0] * continues)
        for piece in pieces:
            write(piece)
        write("\n")
        return
    result = complete(bundle, prompts, sampling, batch, quantize, show_note)
    if as_json:
        print_json(result.to_dict())
    else:
        write("\n\n".join(each.prompt * continues + each.text for each in result) + "\n")


def _read_prompts(file: Path, encoding: str | None) -> list[str]:
    from glassformer.text.questions import are_questions

    if not (prompts := [line for line in decoding.read_lines(file, encoding) if line.strip()]):
        raise UserError("{file} has no prompts. Put one on each line.", file=file)
    if are_questions(prompts, str(file)):
        raise UserError(
            "{file} holds conversations as JSON, which generate would continue as raw text. To "
            "have them answered, give the file to `glassformer chat MODEL --file`.",
            file=file,
        )
    return prompts
