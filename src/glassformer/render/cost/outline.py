"""Which sections a report has, and in what order."""

from glassformer.costing.report import Report
from glassformer.costing.serving.report import ServingReport
from glassformer.costing.traced import TracedReport
from glassformer.render.cost import document, serving, traced, verdicts
from glassformer.render.cost.answer import training_answer
from glassformer.render.cost.wording import Wording
from glassformer.render.document.blocks import Section

AnyReport = Report | TracedReport | ServingReport
DETAILS = ("parameters", "compute", "training", "inference", "symbols")


def summary(report: AnyReport, say: Wording) -> str:
    if isinstance(report, ServingReport):
        return serving.summary(report, say)
    return document.summary(report, say)


def sections(report: AnyReport, say: Wording, working: bool = False) -> list[Section]:
    if isinstance(report, ServingReport):
        return serving.sections(report, say)
    found = [training_answer(report, say)]
    found += [verdicts.plan(report.plan, say)] if report.plan else []
    found.append(Section("headline", [document.headline(report, say)]))
    if isinstance(report, TracedReport):
        found += traced.sections(report, say)
    else:
        makers = (document.parameters, document.compute, document.training, document.inference)
        found += [make(report, say) for make in makers]
        found += [document.symbols(report, found, say)] if working else []
    found += [verdicts.verification(report, say)] if report.comparisons else []
    return [*found, document.notes(report, say)]
