"""Draws a tool's schema together with arguments that fit it."""

WORDS = ["", "Oslo", "12345", "007", "true", "1.5", '"quoted"', "it's", "a\nb", " x ", "é😀", "[1]"]
WORDS += ["\nline\n", "a\\b", "{}", "<b>x</b>", "x < y", "a, b: c"]
KEYS = ["path", "Zone", "a", "ab", "max_count", "x-y", "type", "items"]
SCALARS = [
    ({"type": "string"}, WORDS),
    ({"type": "string", "minLength": 2, "maxLength": 200}, ["12", "null", "a b"]),
    ({"type": "string", "maxLength": 3}, ["", "123"]),
    ({"type": "string", "pattern": "^[0-9]{3}$"}, ["007", "123"]),
    ({"type": "string", "pattern": '^"[a-z]+"$'}, ['"abc"']),
    ({"type": "string", "pattern": "^(?!0)[0-9]{1,4}$|^x"}, ["12", "xylo"]),
    ({"type": "string", "format": "date"}, ["2024-02-28"]),
    ({"type": "string", "format": "binary"}, ["abc"]),
    ({"type": "string", "enum": ["C", "1", "None"]}, ["C", "1", "None"]),
    ({"enum": [1, "two", None, False]}, [1, "two", None, False]),
    ({"const": {"k": [1, "v"]}}, [{"k": [1, "v"]}]),
    ({"type": "integer"}, [0, -7, 10**20]),
    ({"type": "integer", "minimum": -12, "exclusiveMaximum": 250}, [-12, 0, 249]),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1]),
    ({"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 5}, [0, 95]),
    ({"type": "integer", "minimum": -5}, [-5, 0, 1234]),
    ({"type": "integer", "maximum": 17}, [-300, 17]),
    ({"type": "number"}, [1.5, -3, 1e-05, 2.5e30]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [1e-05, 0.5, 1]),
    ({"type": "boolean"}, [True, False]),
    ({"type": ["integer", "null"]}, [3, None]),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["Oslo", "12", None]),
    ({"oneOf": [{"type": "integer"}, {"const": "auto"}]}, [5, "auto"]),
    ({"description": "Anything."}, ["text", 3, None, [1, "a"], {"k": True}]),
]


def draw_tool(rng):
    definitions = {}
    schema, arguments = _object(rng, definitions, depth=2)
    match rng.randrange(6):
        case 0:
            definitions["Root"], schema = schema, {"$ref": "#/$defs/Root"}
        case 1:
            other, _ = _object(rng, definitions, depth=1)
            branches = [_tagged(other, "other"), _tagged(schema, "own")]
            schema, arguments = {"oneOf": branches}, {"kind": "own"} | arguments
        case 2:
            schema = {"allOf": [{"properties": {"id": {"type": "string"}}}, schema | _OPEN]}
            arguments = {"id": "42"} | arguments
        case 3:
            schema["properties"]["parts"] = {"type": "array", "items": {"$ref": "#"}}
            arguments = arguments | {"parts": [arguments]}
    return schema | {"$defs": definitions}, arguments


_OPEN = {"additionalProperties": True}


def _tagged(schema, tag):
    properties = {"kind": {"const": tag}} | schema["properties"]
    return schema | {"properties": properties, "required": ["kind", *schema["required"]]}


def _object(rng, definitions, depth):
    pairs = {
        key: _value(rng, definitions, depth - 1) for key in rng.sample(KEYS, rng.randint(1, 4))
    }
    required = [key for key in pairs if rng.random() < 0.5]
    properties = {key: schema for key, (schema, _) in pairs.items()}
    schema = {"type": "object", "properties": properties, "required": required}
    given = {
        key: value for key, (_, value) in pairs.items() if key in required or rng.random() < 0.7
    }
    return schema | ({"additionalProperties": False} if rng.random() < 0.7 else {}), given


def _value(rng, definitions, depth):
    match rng.randrange(12) if depth >= 0 else None:
        case 0:
            return _object(rng, definitions, depth)
        case 1:
            schema, value = _value(rng, definitions, depth - 1)
            return {"type": "array", "items": schema, "maxItems": 3}, [value] * rng.randrange(3)
        case 2:
            schemas, values = zip(*(_value(rng, definitions, -1) for _ in "ab"), strict=True)
            limits = {"minItems": 2, "maxItems": 2}
            return {"type": "array", "prefixItems": list(schemas)} | limits, list(values)
        case 3:
            schema, value = _value(rng, definitions, depth - 1)
            definitions[name := f"D{len(definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}", "description": "Shared."}, value
        case 4:
            schema, value = _value(rng, definitions, depth - 1)
            keys = rng.choice([{"type": "string"}, {"pattern": "^[a-z]+$"}])
            table = {"type": "object", "propertyNames": keys, "additionalProperties": schema}
            return table, {"key": value}
        case 5:
            schema, value = _object(rng, definitions, depth)
            return {"anyOf": [schema, {"type": "null"}]}, rng.choice([value, None])
    schema, values = rng.choice(SCALARS)
    return schema, rng.choice(values)
