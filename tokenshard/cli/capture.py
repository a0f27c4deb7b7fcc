"""`tokenshard capture`."""

import logging
from pathlib import Path
from typing import Any

import click
from rich import filesize

from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import checked
from tokenshard.capture.manifest import Recipe
from tokenshard.cli import flags
from tokenshard.cli.meter import meter
from tokenshard.cli.terminal import printable

logger = logging.getLogger(__name__)

_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "ignore_eos"
_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"


@click.command(
    cls=flags.Command,
    params=[
        *flags.engine_parameters(skip=["seed"]),
        *flags.flags_for(SamplingParams, set(SamplingParams.__struct_fields__) - set(_SAMPLING)),
    ],
)
@click.option(
    "--text",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Plain text, or JSON Lines of prompts, chats or token ids.",
)
@click.option(
    "--jsonl/--no-jsonl",
    default=None,
    help="Whether --text is JSON Lines. By default it is if named .jsonl, .ndjson or .json.",
)
@click.option(
    "--output",
    required=True,
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="A new or empty folder, or one with an interrupted capture to resume.",
)
@click.option(
    "--context",
    type=click.IntRange(2, 10_000_000),
    default=512,
    show_default=True,
    help="Cut the text, or each line, into windows of this many tokens.",
)
@click.option(
    "--generate",
    type=click.IntRange(min=1),
    help="Let the model continue each window by up to this many tokens, and capture those too.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    help="For --generate: window i uses seed + i. By default it is 0.",
)
@click.option(
    "--teacher-top-k",
    type=click.IntRange(min=1),
    help="Also store this many of each position's best ids and logprobs, for distillation.",
)
@click.option(
    "--hidden-states/--no-hidden-states",
    default=True,
    help="Store what kld and export need. Teacher scores alone are much smaller.  [default: true]",
)
@click.option(
    "--shard-tokens",
    type=click.IntRange(min=1),
    default=8192,
    show_default=True,
    help="Write a shard after about this many tokens. An interruption loses at most one.",
)
def capture(text: Path, jsonl: bool | None, output: Path, shard_tokens: int, **values: Any) -> None:
    """Store what MODEL predicts for a text, as a reference for kld or a teacher."""
    settings, recipe = flags.engine_settings(values), _recipe(values)
    jsonl = text.suffix.lower() in _JSON_SUFFIXES if jsonl is None else jsonl

    from tokenshard.capture import corpus, record, scoring, writer  # These import torch.

    writer.check_folder(output)
    with meter("Capturing") as progress:
        model = scoring.prepare(settings, generates=bool(recipe.generate))
        with corpus.Corpus(text, jsonl, model, recipe) as windows:
            try:
                made = record.record(model, windows, recipe, output, shard_tokens, progress)
            except KeyboardInterrupt:
                logger.info("Interrupted. Finished shards are kept, and the same command resumes.")
                raise
    size = (
        f"{made.positions:,} positions in {made.windows:,} windows, {filesize.decimal(made.bytes)}"
    )
    click.echo(f"{printable(str(output))}: {size}")


def _recipe(values: dict[str, Any]) -> Recipe:
    sampling = flags.given(values, (*_SAMPLING, "seed"))
    if sampling and not values["generate"]:
        name = next(iter(sampling)).replace("_", "-")
        hint = " For teacher scores, use --teacher-top-k." if name == "top-k" else ""
        raise click.UsageError(f"--{name} needs --generate.{hint}")
    checked(SamplingParams, sampling, "sampling parameter")
    if not values["hidden_states"] and not values["teacher_top_k"]:
        raise click.UsageError("--no-hidden-states leaves nothing to store: add --teacher-top-k.")
    return Recipe(
        sampling={"seed": 0} | sampling if values["generate"] else {},
        **flags.given(values, ["context", "generate", "teacher_top_k", "hidden_states"]),
    )
