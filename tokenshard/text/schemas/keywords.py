"""The keywords of one schema object, in any dialect: the drafts, OpenAPI, zod and data sets."""

import re
from typing import Annotated, Any, Self

import msgspec

from tokenshard.utils import shown

JSON_TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
# Function-calling data sets name types as Python and Java do.
_OTHER_NAMES = {
    "null": ("none", "nonetype"),
    "boolean": ("bool",),
    "integer": ("int", "long", "short", "byte", "bigint"),
    "number": ("float", "double"),
    "string": ("str", "char"),
    "array": ("list", "tuple", "set", "arraylist", "sequence"),
    "object": ("dict", "map", "hashmap", "mapping"),
}
_TYPES = {name: {kind} for kind, names in _OTHER_NAMES.items() for name in (kind, *names)}
_TYPES |= {"number": {"integer", "number"}, "any": set(JSON_TYPES), "optional": {"null"}}
_TYPES |= dict.fromkeys(_OTHER_NAMES["number"], _TYPES["number"])

# These keywords limit values of one type, or of any, in a way that no grammar here enforces. Every
# keyword that this file does not name only annotates, as JSON Schema has it.
_UNENFORCED = {
    **dict.fromkeys(("not", "then", "else", "$dynamicRef", "$recursiveRef"), "any"),
    **dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), "object"),
    "unevaluatedProperties": "object",
}
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Keywords(msgspec.Struct, frozen=True, rename="camel"):
    """What a schema object asks of a value itself, apart from references and unions."""

    type: str | list[str | None] | None = None
    enum: list[Any] | None = None
    min_length: _Count = 0
    max_length: _Count | None = None
    pattern: str | None = None
    format: Any = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    # In draft 4 and OpenAPI 3.0 these two are flags on `minimum` and `maximum`.
    exclusive_minimum: bool | int | float | None = None
    exclusive_maximum: bool | int | float | None = None
    multiple_of: Annotated[float, msgspec.Meta(gt=0)] | None = None
    prefix_items: list[Any] | None = None
    items: Any = None
    additional_items: Any = None
    min_items: _Count = 0
    max_items: _Count | None = None
    properties: dict[str, Any] | None = None
    required: list[str] | bool = False  # Draft 3 has a flag on the property.
    pattern_properties: dict[str, Any] | None = None
    additional_properties: Any = None
    property_names: Any = None
    min_properties: _Count = 0
    max_properties: _Count | None = None

    @classmethod
    def read(cls, schema: dict[str, Any]) -> tuple[Self, dict[str, str]]:
        """The keywords, and why they cannot be enforced on values of some types or of "any"."""
        given = {name: value for name, value in schema.items() if value is not None}
        problems = {
            _UNENFORCED[name]: f"a grammar cannot enforce {name}"
            for name, value in given.items()
            if name in _UNENFORCED and not _asks_nothing(name, value, given)
        }
        if "const" in schema and isinstance(listed := given.get("enum", [schema["const"]]), list):
            given["enum"] = [schema["const"]] if schema["const"] in listed else []
        if _allows_all(given.get("not", False)):  # This is how zod writes `undefined`.
            given["enum"], problems = [], {}
        while True:
            try:
                keywords = msgspec.convert(given, cls, strict=False)
                break
            except msgspec.ValidationError as error:
                name = next(iter(re.findall(r"`\$\.(\w+)", str(error))), None)
                problems["any"] = f"{name or 'a keyword'} cannot be {shown(given.get(name or ''))}"
                given = {key: value for key, value in given.items() if name not in (key, None)}
        if keywords.types is None:
            problems["any"] = f"the type {shown(keywords.type)} is unknown"
        return keywords, problems

    @property
    def types(self) -> frozenset[str] | None:
        """The JSON types that `type` allows, or None if it names something else."""
        if self.type is None:
            return JSON_TYPES
        found: set[str] = set()
        for given in self.type if isinstance(self.type, list) else [self.type]:
            # Such names as "Optional[str]", "List[int]" and "int, optional" give their outer type.
            text = re.sub(r"^optional\[", "optional,", str(given).lower()).partition("[")[0]
            for name in re.split("[,|]", text.rstrip("]")):
                if name.strip() not in _TYPES:
                    return None
                found |= _TYPES[name.strip()]
        return frozenset(found)

    @property
    def first_items(self) -> list[Any]:
        """Before 2020, a tuple's items stood in `items`, and the rest in `additionalItems`."""
        return self.items if isinstance(self.items, list) else self.prefix_items or []

    @property
    def later_items(self) -> Any:
        return self.additional_items if isinstance(self.items, list) else self.items


def _asks_nothing(name: str, value: Any, schema: dict[str, Any]) -> bool:
    if name == "uniqueItems":
        return not value or schema.get("maxItems") in (0, 1)
    if name in ("then", "else") and "if" not in schema:
        return True
    return value is False if name == "not" else name != "contains" and _allows_all(value)


def _allows_all(schema: Any) -> bool:
    return schema is True or schema == {}
