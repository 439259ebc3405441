"""glassformer serve"""

import gc
from typing import Annotated

import typer

from glassformer.cli.decoding import Quantize
from glassformer.cli.options import Device, Edit, Lang, Model
from glassformer.phrases import say
from glassformer.render.terminal import show_note
from glassformer.server.defaults import PORT


def command(
    model: Model = "walkthrough",
    port: Annotated[int, typer.Option(help="On 127.0.0.1. 0 is any free one.")] = PORT,
    edit: Edit = None,
    quantize: Quantize = None,
    device: Device = None,
    lang: Lang = "en",
) -> None:
    """Serve the live page and OpenAI's protocol, to this machine only."""
    from glassformer.server.serve import serve

    server = serve(model, port=port, edit=edit, quantize=quantize, device=device, note=show_note)
    gc.freeze()  # or now and then a request waits while all that is loaded is searched for garbage
    print(
        say("The page is at {url}/ and OpenAI's protocol at {url}/v1", url=server.url), flush=True
    )
    show_note(say("Ctrl-C stops the server."))
    server.wait()
