"""The sections of a report on serving."""

from collections import defaultdict
from collections.abc import Iterator

from glassformer.costing.hardware import GPUS
from glassformer.costing.serving.deployment import ALL_REDUCE_SECONDS, Deployment, Work
from glassformer.costing.serving.record import Cache
from glassformer.costing.serving.report import Answers, ServingReport
from glassformer.costing.working import Equation
from glassformer.render.cost import answer, document
from glassformer.render.cost.wording import Wording, in_bytes, in_flops, in_gib
from glassformer.render.document.blocks import Block, Line, Row, Section, Table


def summary(report: ServingReport, say: Wording) -> str:
    given = report.deployment
    parts = (
        say("serving.size", users=given.users, seq=given.seq),
        given.source_seq and say("setup.source", n=given.source_seq),
        say("serving.weights", n=report.parameters, format=given.weights.name),
        given.gpus > 1 and say("serving.gpus", n=given.gpus),
    )
    return say("setup.comma").join(part for part in parts if isinstance(part, str))


def sections(report: ServingReport, say: Wording) -> list[Section]:
    found = [_answer(report, say)]
    found += [_limits(report, report.answers, say)] if report.answers else [_table(report, say)]
    return [*found, _inference(report, say), document.notes(report, say)]


def _answer(report: ServingReport, say: Wording) -> Section:
    given, gpu = report.deployment, report.target
    sizes = given.bytes_on_each()
    caches = [_cache_equation(given, c, n * given.users) for c, n in given.outline.caches.items()]
    hidden = -(-given.outline.hidden // given.gpus)
    numbers = (
        f"{given.weights.width}·{given.chunk}·3·({given.weights.model.d_model} + {hidden})"
        f" + 4·{given.users}·{given.outline.n_logits}"
    )
    working = [Equation("", "w·C·3·(D + F/n) + 4·U·V", numbers, sizes["working"])]
    has_states = any(cache.kind == "state" for cache in given.outline.caches)
    label = say(
        "serving.cache_and_states" if has_states else "serving.cache", bits=given.cache_bits
    )
    rows = {
        "weights": Row([say("groups.weights")], tone="weights"),
        "cache": Row([label], None, "gradients", caches),
        "working": Row([say("serving.working")], None, "activations", working),
    }
    blocks: list[Block] = [
        answer.verdict(given.peak, gpu, bool(report.gpu), given.gpus, say),
        answer.needs([(rows[kind], size) for kind, size in sizes.items()], gpu, say),
        *_advice(report, say),
        answer.other_gpus(report.other_gpus, bool(report.gpu), say),
    ]
    return Section("answer", blocks)


def _advice(report: ServingReport, say: Wording) -> Iterator[Block]:
    given, gpu = report.deployment, report.target
    for index, way in enumerate(report.advice):
        key, size = "serving.unchanged" if index else "plan.change", gpu.needed_for(way.peak)
        sentences = [say(key, n=way.gpus, gpu=answer.name_of(gpu, say), size=in_bytes(size))]
        if (way.weights, way.cache_bits) != (given.weights, given.cache_bits):
            sentences.append(say("serving.rounded"))
        if (way.users, way.seq) != (given.users, given.seq):
            sentences.append(say("serving.less", users=way.users, seq=way.seq))
        yield from (say("setup.space").join(sentences), Line(report.command(way), "command"))
    if report.fits is False and not report.advice:
        yield say("serving.hopeless", gpu=answer.name_of(gpu, say))


def _limits(report: ServingReport, answers: Answers, say: Wording) -> Section:
    given, gpu = report.deployment, report.target
    rows = [
        Row((say("serving.max_users", seq=given.seq), _count(answers.max_users))),
        Row((say("serving.max_context", users=given.users), _count(answers.max_context))),
        Row((say("serving.min_gpus"), _count(answers.min_gpus))),
    ]
    if answers.tokens_per_second:
        cells = say("serving.alone"), _rate(answers.tokens_per_second)
        rows.append(Row(cells, equations=_timing(report, given.decoding(1))))
    if (total := answers.total_tokens_per_second) and given.users > 1:
        cells = say("serving.together", users=given.users), _rate(total)
        rows.append(Row(cells, equations=_timing(report, given.decoding(given.users))))
        rows.append(Row((say("serving.each"), _rate(total / given.users))))
    if answers.first_token_seconds:
        label = say(f"serving.{'first' if given.outline.caches else 'pass'}", n=given.prompt_length)
        cells = label, say.duration(answers.first_token_seconds)
        equations = _timing(report, given.reading())
        if given.outline.n_encoder_layers and given.outline.caches:  # the decoder makes the token
            equations += _timing(report, given.decoding(1))
        rows.append(Row(cells, equations=equations))
    if not gpu.bandwidth:
        return Section("limits", [rows, say("serving.untimed")])
    blocks: list[Block] = [rows, _efficiency(report, say)]
    return Section("limits", blocks if answers.fits else [*blocks, say("serving.if_it_fitted")])


def _efficiency(report: ServingReport, say: Wording) -> str:
    shares = {"bandwidth": report.efficiency, "flops": report.utilization}
    peak = f"{report.gpu.bandwidth:,.4g} GB/s" if report.gpu else say("serving.peak")
    return say("serving.efficiency", peak=peak, **{k: f"{100 * v:.3g}%" for k, v in shares.items()})


def _timing(report: ServingReport, work: Work) -> list[Equation]:
    """In microseconds, since an equation's value is whole."""
    gpu, (bandwidth, flops) = report.target, report.rates(report.target)
    assert bandwidth
    times = f"{work.bytes}/{bandwidth:.4g}, {f'{work.flops}/{flops:.4g}' if flops else 0}"
    sums = f" + {work.n_sums}·({ALL_REDUCE_SECONDS} + {work.sum_bytes}/{gpu.link * 1e9:.4g})"
    numbers = f"1e6·(max({times}){sums if work.n_sums else ''})"
    return [Equation("µs", numbers, numbers, round(1e6 * work.seconds(gpu, bandwidth, flops)))]


def _table(report: ServingReport, say: Wording) -> Section:
    headings = ("gpu", "fits", "memory", "users", "gpus", "speed")
    rows = [Row([say(f"plan.{heading}") for heading in headings], tone="heading")]
    for gpu in GPUS:
        answers = report.answers_for(gpu)
        speed = answers.tokens_per_second if answers.max_users else None
        cells = [gpu.name, say("plan.yes" if answers.fits else "plan.no"), in_gib(gpu.bytes)]
        cells += [_count(answers.max_users), _count(answers.min_gpus), _rate(speed)]
        rows.append(Row(cells, tone="good" if answers.fits else "bad"))
    return Section("plan", [rows, _efficiency(report, say)])


def _inference(report: ServingReport, say: Wording) -> Section:
    given, weights = report.deployment, report.deployment.weights
    bits = f"{8 * sum(weights.sizes) / report.parameters:.2f}"
    rows: Table = [
        Row((say("serving.all_weights"), in_bytes(report.weight_bytes)), tone="total"),
        Row((say("serving.bits"), bits)),
        Row((say("serving.all_caches"), in_bytes(report.kv_cache_bytes)), tone="total"),
    ]
    by_kind = defaultdict(list)
    for cache, count in given.outline.caches.items():
        by_kind[cache.kind].append(_cache_equation(given, cache, count * given.users * given.gpus))
    for kind, equations in by_kind.items():
        cells = say(f"caches.{kind}"), in_bytes(sum(equation.value for equation in equations))
        rows.append(Row(cells, equations=equations))
    if given.outline.caches:
        work = given.decoding(1)
        rows.append(Row((say("serving.read"), in_bytes(work.bytes))))
        rows.append(Row((say("serving.flops"), in_flops(work.flops))))
    return Section("inference", [rows])


def _cache_equation(given: Deployment, cache: Cache, count: int) -> Equation:
    """The bytes of a value · the tokens that are kept · the values for each, on one GPU."""
    width, n_kept, values = given.width_of(cache), given.n_kept(cache), given.values_on_each(cache)
    numbers = f"{count} × {width}·{n_kept}·{values}".removeprefix("1 × ")
    return Equation("", numbers, numbers, count * width * n_kept * values)


def _count(count: int | None) -> str:
    return f"{count:,}" if count else "–"


def _rate(rate: float | None) -> str:
    return f"{rate:,.{1 if rate < 99.95 else 0}f}" if rate else "–"
