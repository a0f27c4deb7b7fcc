"""Checks the arguments of control calls, on the caller's thread and before anything changes."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tokenshard.api.errors import InvalidRequestError
from tokenshard.driver.requests.handle import RequestHandle
from tokenshard.utils import shown

T = TypeVar("T")


def one_of(options: Iterable[T], value: Any, name: str) -> T:
    by_value = {option: option for option in options}
    try:
        return by_value[value]
    except (KeyError, TypeError):
        expected = ", ".join(map(str, by_value))
        message = f"{name}={shown(value)}: expected one of {expected}"
        raise InvalidRequestError(message, name) from None


def listed(value: Any) -> list[Any]:
    """The items of a collection, or a lone value as the only item."""
    if isinstance(value, str | bytes | RequestHandle):  # iterating a handle waits for its tokens
        return [value]
    try:
        items = iter(value)
    except TypeError:
        return [value]
    return list(items)


def request_ids(requests: Any) -> set[str]:
    ids = [
        item.request_id if isinstance(item, RequestHandle) else item for item in listed(requests)
    ]
    for item in ids:
        if not isinstance(item, str):
            message = f"expected request ids or handles, got {shown(item)}"
            raise InvalidRequestError(message, "request_ids")
    return set(ids)
