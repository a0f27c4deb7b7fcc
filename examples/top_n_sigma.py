"""A custom sampler: top-n-sigma (Tang et al., 2024), for the requests that ask for it.

    python -m tokenshard generate HuggingFaceTB/SmolLM2-135M-Instruct \
        --sampler examples.top_n_sigma:TopNSigma --extra-args '{"n_sigma": 1.0}' \
        --temperature 3 --return-sampling-mask --prompt "Once upon a time"

The sampler only says which scores to draw from. The engine draws, and so the masks, the sampling
logprobs and the processed scores all describe this distribution.
"""

import math

from torch import Tensor

from tokenshard import Sampler, SamplingParams


class TopNSigma(Sampler):
    """Keeps the tokens within `n_sigma` standard deviations of the best, at any temperature."""

    def applies_to(self, params: SamplingParams) -> bool:
        return "n_sigma" in (params.extra_args or {})

    def validate_params(self, params: SamplingParams) -> None:
        n_sigma = params.extra_args["n_sigma"]
        if not isinstance(n_sigma, int | float) or not 0 <= n_sigma < math.inf:
            raise ValueError(f"n_sigma must be a number of at least 0, not {n_sigma!r}")
        if params.temperature == 0 or params.top_k or params.top_p < 1 or params.min_p:
            raise ValueError("n_sigma needs a temperature above 0, and no top_k, top_p or min_p")

    def __call__(
        self, scores: Tensor, params: SamplingParams, history: Tensor, position: int
    ) -> Tensor:
        gaps = scores - scores.max()
        # In float64, so that the order of the sum does not move the cut.
        sigma = scores[scores.isfinite()].double().std(correction=0)
        too_low = gaps < -params.extra_args["n_sigma"] * sigma
        return gaps.masked_fill(too_low, -math.inf) / params.temperature
