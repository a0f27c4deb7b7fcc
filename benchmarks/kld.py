"""`tokenshard kld` beside the plain transformers script that holds both models.

Each side has its models loaded, and measures an int4 version on the same windows. The capture is
made beforehand, as it is once for any number of candidates; reading and checking it is timed.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.figures import alternate, seconds
from benchmarks.workloads import load_transformers
from examples.quantisation import SCHEMES, quantise, sample_text
from tokenshard.capture import compare, scoring
from tokenshard.capture.corpus import Corpus
from tokenshard.capture.manifest import WINDOWING, Recipe
from tokenshard.capture.reader import Capture
from tokenshard.capture.record import record
from tokenshard.capture.report import Tally, spell_ids
from tokenshard.driver.engine import Engine

CHARACTERS = 16_000  # about 4,000 tokens
RECIPE = Recipe(context=512, windowing=WINDOWING)
SETTINGS = {"device": "cpu", "executor": "inline"}


def measure(model: str, repeats: int) -> dict[str, list[float]]:
    """Seconds per repeat, under "tokenshard" and "transformers"."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        capture = _capture(model, folder)
        quantise(model, folder / "int4", SCHEMES["int4"])
        peers = load_transformers(model), _dequantised(model, folder / "int4")
        windows = [torch.tensor(window.token_ids).long() for window in capture]
        candidate = scoring.prepare(SETTINGS | {"model": str(folder / "int4")})
        means: list[float] = []
        with compare.candidate_engine(candidate, capture) as engine:
            contenders = {
                "tokenshard": lambda _: seconds(lambda: means.append(_ours(engine, capture))),
                "transformers": lambda _: seconds(lambda: means.append(_plain(*peers, windows))),
            }
            times = alternate(contenders, repeats)
    assert math.isclose(min(means), max(means), rel_tol=1e-3), means
    return times


def _capture(model: str, folder: Path) -> Capture:
    (folder / "text.txt").write_text(sample_text(CHARACTERS), encoding="utf-8")
    reference = scoring.prepare(SETTINGS | {"model": model})
    with Corpus(folder / "text.txt", False, reference, RECIPE) as corpus:
        record(reference, corpus, folder / "capture", 8192, lambda done, total: None)
    return Capture(folder / "capture")


def _dequantised(model: str, folder: Path) -> Any:
    """As a plain model, so that the hooks of compressed-tensors cost the peer nothing."""
    quantised, plain = load_transformers(str(folder)), load_transformers(model)
    quantised(torch.tensor([[0]]))  # it decompresses on first use
    weights = quantised.state_dict()
    plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
    return plain


def _ours(engine: Engine, capture: Capture) -> float:
    tally = Tally(min_context=1, worst=5, decode=spell_ids)
    for window, columns in compare.with_model(engine, capture, first=1):
        tally.add(window, columns)
    return tally.all.figures().mean_kld


@torch.inference_mode()
def _plain(reference: Any, candidate: Any, windows: list[torch.Tensor]) -> float:
    klds = []
    for ids in windows:
        log_p, log_q = (
            model(ids[None], use_cache=False).logits[0, :-1].log_softmax(dim=1)
            for model in (reference, candidate)
        )
        klds.append((log_p.exp() * (log_p - log_q)).sum(dim=1))
    return torch.cat(klds).mean().item()
