"""Says in words what a comparison measured. The table and the plot carry the same words."""

import math
from collections.abc import Sequence

from tokenshard.capture.report import Report

_MOST_DECIMALS = 7


def what_was_measured(reports: Sequence[Report]) -> list[str]:
    """Returns sentences that describe `reports`, which must all be of one capture."""
    first = reports[0]
    scored = f"{_count(first.tokens, 'token')} in {_count(first.windows, 'window')}"
    if first.min_context > 1:
        scored += f", each with at least {first.min_context} before it"
    sentences = [f"KL is from reference to candidate, over the whole vocabulary, on {scored}."]
    if first.windows > 1:
        sentences.append("Errors are one standard error, taken over windows.")
    else:
        sentences.append("One window gives no error estimate; capture a longer text for that.")

    if first.source == "logits":
        return [*sentences, "The logits were saved by another run, so all of its error counts."]
    models = [("The reference", first.reference_rounds_activations, first.reference_kv_cache)]
    models += [(r.candidate, r.rounds_activations, r.kv_cache) for r in reports]
    rounded = [f"{name} rounds its activations." for name, rounds, _ in models if rounds]
    rounded += [f"{name} has a KV cache in {cache}." for name, _, cache in models if cache]
    scope = "Quantisation error" if rounded else "Weight error"
    if any(report.includes_rounding for report in reports):
        scope += " and rounding, as the numerics are not exactly the capture's"
    else:
        scope += " only"
    rest = "" if rounded else ": activations and the KV cache are not quantised"
    sentences.append(f"{scope}{rest}.")
    loaded = [("The reference", first.reference_quantization)]
    loaded += [(report.candidate, report.quantization) for report in reports]
    sentences += [f"{name} is quantised to {kind} as it loads." for name, kind in loaded if kind]
    sentences += rounded
    for part in sorted({part for report in reports for part in report.unused}):
        sentences.append(f"No window is long enough to use {part}, so it is not measured.")
    return sentences + [
        f"{report.candidate} also quantises {' and '.join(report.left_out)}, which is left out."
        for report in reports
        if report.left_out
    ]


def mean_with_error(report: Report) -> str:
    """Formats the mean KL and its error, both rounded at the error's second significant digit."""
    if not (error := report.mean_kld_window_stderr):
        return f"{report.mean_kld:.4g}"
    if (decimals := max(0, 1 - math.floor(math.log10(error)))) > _MOST_DECIMALS:
        return f"{report.mean_kld:.2e} ± {error:.1e}"
    return f"{report.mean_kld:.{decimals}f} ± {error:.{decimals}f}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
