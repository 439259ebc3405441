"""`glassformer cost`."""

from pathlib import Path
from typing import Annotated

import typer

from glassformer.cli import options
from glassformer.phrases import Phrase

_STEP, _SERVE, _PLAN, _REPORT = "The training step", "Serving", "The plan", "The report"


def _option(text: str, panel: str, *names: str, metavar: str | None = None) -> object:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar)


def command(
    model: options.Model,
    changes: options.Changes = None,
    edit: options.Edit = None,
    batch: Annotated[int, _option("Sequences in one pass, on each device.", _STEP)] = 1,
    seq: Annotated[
        int | None,
        _option("Tokens in each. By default the context, up to 1,024, or 4,096 to serve.", _STEP),
    ] = None,
    source_seq: Annotated[int | None, _option("An encoder's, if it is not --seq.", _STEP)] = None,
    accumulation: Annotated[int, _option("Passes for each optimizer step.", _STEP)] = 1,
    precision: Annotated[str, _option("fp32, bf16-mixed, bf16 or fp16-mixed.", _STEP)] = "fp32",
    optimizer: Annotated[str, _option("adamw, adamw-8bit, muon or sgd.", _STEP)] = "adamw",
    adam_kernel: Annotated[
        str | None, _option("Under transformers: for-loop, foreach or fused.", _STEP)
    ] = None,
    attention: Annotated[str, _option("fused or explicit.", _STEP)] = "fused",
    recompute: Annotated[
        bool, _option("Run each block again in the backward pass.", _STEP, "--recompute")
    ] = False,
    lora: Annotated[int | None, _option("Train adapters alone.", _STEP, metavar="RANK")] = None,
    lora_alpha: Annotated[float | None, _option("Adapters scale by this / RANK.", _STEP)] = None,
    lora_targets: Annotated[
        str | None, _option("The layers to adapt, as q,v. By default, all.", _STEP)
    ] = None,
    quantize: Annotated[
        str | None,
        _option(
            "nf4, with --lora. With --serve also bf16, fp8, int8, awq, gptq, q8_0, q4_k_m…",
            _STEP,
            metavar="FORMAT",
        ),
    ] = None,
    stack: Annotated[str | None, _option("glassformer or transformers.", _STEP)] = None,
    device: Annotated[
        str | None, _option("Whose kernels: cuda with --gpu, and otherwise cpu.", _STEP)
    ] = None,
    serve: Annotated[bool, _option("Cost serving, and not training.", _SERVE, "--serve")] = False,
    users: Annotated[int, _option("At once, each with --seq tokens.", _SERVE)] = 1,
    cache_bits: Annotated[int | None, _option("16 by default, 8 or 32.", _SERVE)] = None,
    efficiency: Annotated[
        float | None, _option("The share of the memory's bandwidth. By default, 0.7.", _SERVE)
    ] = None,
    gpu: Annotated[
        str | None,
        _option("H100, M3-Max-64GB, a size such as 24GB, or here for this machine.", _PLAN),
    ] = None,
    gpus: Annotated[int, _option("How many devices share the work.", _PLAN)] = 1,
    sharding: Annotated[str, _option("ddp, zero1, zero2, or zero3 (fsdp).", _PLAN)] = "ddp",
    tokens: Annotated[str | None, _option("Time this many, as 300B or 1e12.", _PLAN)] = None,
    utilization: Annotated[
        float | None, _option("The share of the peak FLOP/s. By default, 0.4.", _PLAN)
    ] = None,
    verify: Annotated[
        bool, _option("Run the real step, and compare.", _REPORT, "--verify")
    ] = False,
    details: Annotated[
        bool, _option("With --gpu, show the breakdowns too.", _REPORT, "--details")
    ] = False,
    working: Annotated[bool, _option("Show every formula.", _REPORT, "--working")] = False,
    html: Annotated[Path | None, _option("Also write a page.", _REPORT, metavar="FILE")] = None,
    lang: options.Lang = "en",
    json: options.Json = False,
) -> None:
    """Count parameters, FLOPs and memory, and say where training or serving fits."""
    given = options.all_but(locals(), "details", "html", "json")

    from glassformer.api.cost import cost

    given["changes"] = options.parse_changes(changes)
    report = cost(**given)
    if html:
        from glassformer.render.terminal import show_note

        show_note(Phrase("Wrote {path}", path=report.save_html(html)))
    if json:
        return options.print_json(report.to_dict())
    from glassformer.render.cost.terminal import show

    return show(report, report.lang, working, details)
