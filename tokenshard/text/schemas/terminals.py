"""Lark terminals for strings without their quotes, and for numbers.

llguidance's `%json` serves where it can. But it writes a string only in JSON's quotes, knows no
lookahead, bans exponents once a number has a bound, and holds bounds as doubles.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator

from tokenshard.protocol.grammars import literal
from tokenshard.text.schemas.shapes import Number, SchemaError, Text

# Any bytes. With any text in its place, llguidance could prove that `~(ANY "x" ANY)` has failed
# only by trying every continuation, which a `maxLength` of 200 puts past its limits.
ANY = r"(~/[^\s\S]/)"
NO_TEXT = f"(~{ANY})"

_MONTH_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_DATE, _TIME = f"[0-9]{{4}}-{_MONTH_DAY}", rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]"
_GROUP, _ATOM = f"{_HEX}{{1,4}}", "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _groups(least: int, most: int) -> str:
    some = f"{_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
    return f"({some})?" if most and not least else some


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@/?#\[\]-]|%{_HEX}{{2}})*",
}

_PATTERN_PARTS = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)
_STRAY_BRACE = re.compile(r"(\\[pPxub]\{|\\.|\{[0-9]+(?:, ?[0-9]*)?\})|\{(,[0-9]+\})?")
_MOST_GROWTH = 256  # A pattern's terminal may be this many times as long as the pattern.
_MOST_DIGITS, _MOST_EXPONENT = 40, 308
_POWERS = {power: float(f"1e{power}") for power in range(-_MOST_EXPONENT, _MOST_EXPONENT + 1)}


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def holding(*parts: str) -> str:
    """Any bytes with one of these expressions among them."""
    return f"({ANY} ({' | '.join(parts)}) {ANY})"


def repeat(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"


def text(shape: Text) -> str:
    """The strings of a shape, as they are."""
    parts = [f"/(?s:.{repeat(shape.min_length, shape.max_length)})/"]
    parts += [regex(FORMATS[name]) for name in shape.formats]
    try:
        parts += map(_searching, shape.patterns)
        parts += [f"~{_searching(pattern)}" for pattern in shape.excluded_patterns]
    except (OverflowError, RecursionError):
        raise SchemaError(shape.place, "its pattern has too many lookaheads or anchors") from None
    return f"({' & '.join(parts)})"


@functools.lru_cache(maxsize=16)  # Unions multiply the uses of a pattern.
def portable(pattern: str) -> str:
    """A pattern of JavaScript or Python, as Rust's `regex` needs it spelt."""
    parts = _PATTERN_PARTS.findall(re.sub(r"\\0(?![0-9])|\\.", _portable_escape, pattern))
    nests_classes = "]" in parts  # Only Rust has classes within a class.
    spelt = []
    for is_class, run in itertools.groupby(parts, lambda p: p[0] == "[" and len(p) > 1):
        if not is_class:
            text = "".join({r"\A": "^", r"\Z": "$"}.get(part, part) for part in run)
            spelt.append(_STRAY_BRACE.sub(lambda m: m[1] or ("{0" + m[2] if m[2] else r"\{"), text))
        elif nests_classes:
            spelt += run
        else:
            classes = (r"[\s\S]" if part == "[^]" else part for part in run)
            spelt += (re.sub(r"(\\.|^\[)|\[", lambda m: m[1] or r"\[", part) for part in classes)
    return "".join(spelt)


def _portable_escape(escape: re.Match[str]) -> str:
    """zod escapes all but ASCII letters and digits, and to Rust `\\<` is the start of a word."""
    character = escape[0][1]
    if escape[0] == r"\0":
        return r"\x00"
    return character if character in "<>" or not character.isascii() else escape[0]


def has_lookahead(pattern: str) -> bool:
    return "(?=" in pattern or "(?!" in pattern


def _searching(pattern: str) -> str:
    """The texts in which a pattern is found."""
    most = _MOST_GROWTH * (len(pattern) + 1)
    branches = (
        f"{'' if '^' in parts else ANY} {_beginning(parts, ANY, most)}"
        for parts in _openings(_PATTERN_PARTS.findall(pattern))
    )
    return _union(branches, most)


def _openings(pattern: list[str]) -> Iterator[list[str]]:
    """A pattern's branches, where `(^|/)a` counts as two, since only one of them is anchored."""
    for parts in _split(pattern):
        end = next((index for index, depth in enumerate(_depths(parts)) if not depth), 0)
        start = 3 if parts[1:3] == ["?", ":"] else 1
        inside, rest = parts[start:end], parts[end + 1 :]
        if "^" in inside and inside[0] != "?" and rest[:1] not in (["*"], ["+"], ["?"], ["{"]):
            yield from (opening + rest for opening in _openings(inside))
        else:
            yield parts


def _beginning(pattern: list[str], rest: str, most: int) -> str:
    """The texts that begin with a match and go on as `rest`, in at most `most` characters."""
    return _union((_branch(parts, rest, most) for parts in _split(pattern)), most)


def _branch(parts: list[str], rest: str, most: int) -> str:
    """A lookahead becomes an intersection with all that follows it.

    So a group with a lookahead or a `$` gets what follows it at the end of each of its branches.
    """
    parts = parts[parts[:1] == ["^"] :]
    ends = [index + 1 for index, depth in enumerate(_depths(parts)) if not depth]
    for start, end in itertools.pairwise([0, *ends]):
        group, count = parts[start:end], "".join(parts[end : end + 1])
        kind = "".join(group[1:3]) if group[1:2] == ["?"] else ""
        if kind not in ("", "?:", "?=", "?!"):
            break  # Flags such as `(?i)` would not reach past the cut.
        if count in ("*", "+", "{") or not (has_lookahead("".join(group)) or "$" in group[1:]):
            continue
        inside, after = (
            group[1 + len(kind) : -1],
            _beginning(parts[end + (count == "?") :], rest, most),
        )
        if kind in ("?=", "?!"):
            here = f"({after} & {'~' * (kind == '?!')}{_beginning(inside, ANY, most)})"
        else:
            here = _beginning(inside, after, most)
        return f"{_plain(parts[:start])} {_union([here, *[after] * (count == '?')], most)}"
    return f"{_plain(parts)} {'' if '$' in parts else rest}"


def _union(branches: Iterable[str], most: int) -> str:
    taken = []
    for branch in branches:
        taken.append(branch)
        if (most := most - len(branch)) < 0:
            raise OverflowError
    return f"({' | '.join(taken)})"


def _plain(parts: list[str]) -> str:
    return regex("".join(parts)) if parts else '""'


def _depths(parts: list[str]) -> Iterator[int]:
    return itertools.accumulate((part == "(") - (part == ")") for part in parts)


def _split(parts: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for part, depth in zip(parts, _depths(parts), strict=True):
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def integers(low: float, high: float) -> str:
    """The integers from `low` to `high`. A bound of over 40 digits is taken as one of 40."""
    # llguidance allows -0 between two bounds, and outputs depend on the masks being the same.
    sides = ["-0"] if -math.inf < low < 0 <= high < math.inf else []
    for sign, least, most in ("", max(low, 0), high), ("-", max(-high, 1), -low):
        if most == math.inf and least < 10**_MOST_DIGITS:
            digits = len(str(int(least)))
            longer = f"[1-9][0-9]{{{digits},}}"
            sides.append(f"{sign}({_naturals(int(least), 10**digits - 1)}|{longer})")
        elif least <= (most := min(most, 10**_MOST_DIGITS)):
            sides.append(f"{sign}({_naturals(int(least), int(most))})")
    return f"/{'|'.join(sides)}/" if sides else NO_TEXT


def _naturals(low: int, high: int) -> str:
    """Cuts the range into runs that have fixed leading digits, and any digits after them."""
    runs = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        step, head = 10**free, str(low)[: len(str(low)) - free]
        count = min(10 - int(head[-1]), (high - low + 1) // step)
        tail = f"[0-9]{{{free}}}" if free else ""
        runs.append(f"{head[:-1]}[{head[-1]}-{int(head[-1]) + count - 1}]{tail}")
        low += count * step
    return "|".join(runs)


def with_exponent(shape: Number) -> list[str]:
    """Numbers within the bounds as Python and JavaScript write them, such as 1e-05 or 2.5e+20."""
    bounds = [b for b in (shape.minimum, shape.maximum) if "e" in repr(b) and shape.accepts(b)]
    spellings = [literal(repr(bound)) for bound in bounds]
    sides = ("", shape.minimum, shape.maximum), ("-", -shape.maximum, -shape.minimum)
    for (sign, low, high), direction in itertools.product(sides, (-1, 1)):
        excludes_low = shape.excludes_maximum if sign else shape.excludes_minimum
        powers = range(1, _MOST_EXPONENT if high > 0 else 1)
        leading = {power: _digits(direction * power, low, high, excludes_low) for power in powers}
        for digits, group in itertools.groupby(powers, leading.get):
            if digits and (run := list(group)):
                exponent = f"{'-' if direction < 0 else '[+]?'}0?({_naturals(run[0], run[-1])})"
                spellings.append(rf"/{sign}[{digits}](\.[0-9]+)?[eE]{exponent}/")
    return spellings


def _digits(power: int, low: float, high: float, excludes_low: bool) -> str:
    """The leading digits with which every number of this exponent lies within the bounds."""
    least, most = _POWERS[power], _POWERS[power + 1]
    if low < least and most < high:
        return "1-9"
    if most < low or high < least:
        return ""
    edges = [float(f"{digit}e{power}") for digit in range(1, 11)]
    return "".join(
        str(digit)
        for digit, (start, end) in enumerate(itertools.pairwise(edges), 1)
        if (low < start if excludes_low else low <= start) and end <= high
    )
