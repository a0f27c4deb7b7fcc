"""The exceptions that Tokenshard raises on purpose. Each message is written for the user."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self


class TokenshardError(Exception):
    """The base of them all."""


class ConfigError(TokenshardError, ValueError):
    """The engine cannot start with these settings or this checkpoint."""

    @classmethod
    def listing(cls, problems: Sequence[str]) -> Self:
        if len(problems) == 1:
            return cls(problems[0])
        return cls("\n  ".join([f"{len(problems)} problems with the settings:", *problems]))


class InvalidRequestError(TokenshardError, ValueError):
    """A request was refused at admission. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    def at(self, place: str) -> Self:
        """The same refusal, of one among several prompts."""
        return type(self)(f"{place}: {self}", self.param)


class ContextLengthError(InvalidRequestError):
    """A prompt is too long. Clients shorten or skip it when they find `describe`'s words."""

    @classmethod
    def describe(cls, limit: int, cause: str, param: str = "prompt") -> Self:
        return cls(f"This model's maximum context length is {limit} tokens; {cause}", param)


class WeightUpdateError(TokenshardError, ValueError):
    """An update was refused or cut short. Every rank still has the weights it had."""


class CaptureError(TokenshardError, ValueError):
    """A capture cannot be made from this input, or is damaged, unfinished or of another kind."""


class EngineError(TokenshardError, RuntimeError):
    """The engine cannot take a request: it has failed, or is closed, paused or asleep."""


class WorkerError(EngineError):
    """A rank died, raised or missed its deadline. The message names the rank and the cause."""


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Refuse a caller's value that raises when it is converted or quoted, whatever it raises.

    Examples are a list that holds itself, a tensor with no data, and an integer of 5,000 digits.
    """
    try:
        yield
    except InvalidRequestError:
        raise
    except Exception as error:
        raise InvalidRequestError(f"{name} cannot be read: {error}", name) from error
