"""`diffusion_config`, under vLLM's names, and the settings that a diffusion model cannot honour."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

import msgspec

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import check_fields
from tokenshard.protocol.model import ModelSpec
from tokenshard.utils import without_nulls

_Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e4)]

_UNFILTERED = "denoising weighs every token, and then gives the most likely"
_LEFT_TO_RIGHT = "it depends on the tokens before, and a canvas makes all its tokens at once"
_NOT_DRAWN = "the output is the canvas that denoising settles on, and no token of it is one draw"
REFUSED_PARAMS = {
    "temperature": "it falls from t_max to t_min of diffusion_config as a canvas is denoised",
    **dict.fromkeys(("top_k", "top_p", "min_p"), _UNFILTERED),
    **dict.fromkeys(
        ("repetition_penalty", "frequency_penalty", "presence_penalty"), _LEFT_TO_RIGHT
    ),
    **dict.fromkeys(("bad_words", "structured_outputs", "thinking_token_budget"), _LEFT_TO_RIGHT),
    **dict.fromkeys(("return_sampling_mask", "trace_decode_token_ids"), _NOT_DRAWN),
}
_REFUSED_SETTINGS = {
    "speculative_config": _LEFT_TO_RIGHT,
    "num_speculative_tokens": _LEFT_TO_RIGHT,
    "logits_processors": _LEFT_TO_RIGHT,
    "sampler": _NOT_DRAWN,
    "return_sampling_mask": _NOT_DRAWN,
    "enable_return_routed_experts": "a position takes other experts in each denoising step",
}
_DEFAULT_PARAMS = SamplingParams()


class DenoisingOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are those of transformers."""

    t_min: _Amount = 0.4
    t_max: Annotated[float, msgspec.Meta(ge=1e-6, le=1e4)] = 0.8
    entropy_bound: _Amount = 0.1
    confidence_threshold: _Amount = 0.005
    stability_threshold: Annotated[int, msgspec.Meta(ge=0, le=4096)] = 1


class DiffusionConfig(msgspec.Struct, frozen=True, kw_only=True):
    canvas_length: _Count
    max_denoising_steps: _Count = 48
    model_options: DenoisingOptions = DenoisingOptions()

    @classmethod
    def parse(
        cls, config: EngineConfig, spec: ModelSpec, generation: Mapping[str, Any]
    ) -> Self | None:
        """The engine's setting over the checkpoint's, or None for an autoregressive model."""
        if spec.canvas_length is None:
            if config.diffusion_config:
                raise ConfigError(f"diffusion_config: {spec.family} is not a diffusion model")
            return None
        given = without_nulls(config.diffusion_config or {})
        if not isinstance(options := given.pop("model_options", {}), Mapping):
            raise ConfigError("diffusion_config: model_options must be a JSON object")
        if misplaced := given.keys() & DenoisingOptions.__struct_fields__:
            raise ConfigError(f"diffusion_config: {min(misplaced)} belongs in model_options")
        stored = without_nulls(generation)
        if isinstance(sampler := stored.get("sampler_config"), Mapping):
            stored |= sampler

        def among(*keys: str) -> dict[str, Any]:
            return {key: stored[key] for key in keys if key in stored}

        outer = {"canvas_length": spec.canvas_length} | among("max_denoising_steps") | given
        inner = among(*DenoisingOptions.__struct_fields__) | without_nulls(options)
        good, bad = check_fields(cls, outer, "key")
        good_options, bad_options = check_fields(DenoisingOptions, inner, "model option")
        if bad or bad_options:
            raise ConfigError(
                f"diffusion_config: {'; '.join(p.message for p in bad + bad_options)}"
            )
        parsed = cls(**good, model_options=DenoisingOptions(**good_options))
        if problems := [*parsed._conflicts(config, stored)]:
            raise ConfigError("; ".join(problems))
        return parsed

    def check(self, params: SamplingParams) -> None:
        """Refuse a request's settings that have no meaning here."""
        if refusals := _refusals(msgspec.structs.asdict(params)):
            raise InvalidRequestError("; ".join(refusals.values()), next(iter(refusals)))

    def _conflicts(self, config: EngineConfig, generation: Mapping[str, Any]) -> Iterator[str]:
        options = self.model_options
        if options.t_min > options.t_max:
            yield f"diffusion_config: t_min={options.t_min} exceeds t_max={options.t_max}"
        if self.canvas_length > config.max_num_batched_tokens:
            yield (
                f"max_num_batched_tokens={config.max_num_batched_tokens}: a step must hold a whole "
                f"canvas, and canvas_length is {self.canvas_length}"
            )
        for name, reason in _REFUSED_SETTINGS.items():
            if getattr(config, name):
                yield _refusal(name, reason)
        for refusal in _refusals(generation).values():
            yield f"among the sampling defaults of generation_config, {refusal}"


def _refusals(values: Mapping[str, Any]) -> dict[str, str]:
    """A value that asks for nothing, such as a top_p of 1, is no reason to refuse."""

    def asks(name: str) -> bool:
        value, default = values.get(name), getattr(_DEFAULT_PARAMS, name)
        return value not in (None, [], default or 0) and (name, value) != ("top_k", -1)

    return {name: _refusal(name, reason) for name, reason in REFUSED_PARAMS.items() if asks(name)}


def _refusal(name: str, reason: str) -> str:
    return f"{name} has no meaning for a diffusion model ({reason}), so leave it out"
