"""Arithmetic and verdicts written out, the same on every surface."""

from glassformer.explanation.records import Trace, Training


def verdict_label(trace: Trace) -> str:
    """The key of the check's heading. A model that was changed on purpose has not failed."""
    verdict = trace.check.verdict
    return "differs" if verdict == "failed" and trace.departures else verdict


def adam_lines(training: Training) -> list[tuple[str, str, str]]:
    """Each quantity's formula, the formula with its numbers, and the result."""
    update, tuning = training.update, training.tuning
    g, m, v = (f"{x:.4g}" for x in (update.gradient, update.mean, update.mean_square))
    m_hat, v_hat = f"{update.corrected_mean:.4g}", f"{update.corrected_square:.4g}"
    rest1, rest2 = f"{1 - tuning.beta1:g}", f"{1 - tuning.beta2:g}"
    return [
        ("g = ∂loss / ∂w", "", g),
        ("m = β₁·0 + (1 − β₁) g", f"{rest1} × {g}", m),
        ("v = β₂·0 + (1 − β₂) g²", f"{rest2} × ({g})²", v),
        ("m̂ = m / (1 − β₁)", f"{m} / {rest1}", m_hat),
        ("v̂ = v / (1 − β₂)", f"{v} / {rest2}", v_hat),
        (
            "w ← w − η m̂ / (√v̂ + ε)",
            f"{update.before:.7f} − {tuning.rate:g} × {m_hat} / (√{v_hat} + {tuning.eps:g})",
            f"{update.after:.7f}",
        ),
    ]
