"""Seeded schemas, grammars and regexes: most are merely odd, and some are built to be costly."""

_EXTREMES = [0, 1, 2, 7, 100, 5000, 10**6, 2**31, 2**64, 10**30, -1, 0.1, 1e-300, 1.7e308]
_ATOMS = ["a", "b", "é", ".", r"\d", r"\w", r"\p{L}", "[a-z]", '[^"]', r"\x00", "😀", ""]
_FORMATS = ["email", "uri", "date-time", "uuid", "ipv6", "hostname", "duration", "path"]
_TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
_NAMES = ["a", "b", "c", "", "é", '"', "\n", "$ref", "</parameter>"]
_TERMINALS = [
    '"a"',
    '"ab"',
    '""',
    '" "',
    "[a-z]",
    "[^a]",
    ".",
    r'"\x00"',
    r"[\x00-\uffff]",
    '"é"',
]


def regex(rng, depth=4):
    if not depth or rng.random() < 0.2:
        return rng.choice(_ATOMS)
    parts = [regex(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return f"({rng.choice(['', '|']).join(parts)}){_repeat(rng)}"


def schema(rng, depth=4):
    def part():
        return schema(rng, depth - 1)

    def numbers(*keys):
        return {
            key: rng.choice(_EXTREMES[: rng.choice([7, 7, None])])
            for key in keys
            if rng.random() < 0.25
        }

    if not depth:
        return rng.choice([{"type": rng.choice(_TYPES)}, {}, {"$ref": "#"}, {"const": "a"}])
    names = rng.sample(_NAMES, rng.randrange(4))
    match rng.randrange(10):
        case 0 | 1:
            properties = {name: part() for name in names}
            return {"type": "object", "properties": properties, "required": names[:2]}
        case 2:
            patterns = {regex(rng, 2): part() for _ in names}
            return {"patternProperties": patterns, **numbers("minProperties", "maxProperties")}
        case 3:
            return {"type": "array", "items": part(), **numbers("minItems", "maxItems")}
        case 4:
            return {"type": "string", "pattern": regex(rng), **numbers("minLength", "maxLength")}
        case 5:
            return {"type": "string", "format": rng.choice(_FORMATS), **numbers("maxLength")}
        case 6:
            return {"type": rng.choice(_TYPES[1:3]), **numbers("minimum", "maximum", "multipleOf")}
        case 7 | 8:
            return {
                rng.choice(["anyOf", "allOf", "oneOf"]): [part() for _ in range(len(names) + 1)]
            }
    key = rng.choice(["enum", "$ref", "type", "required", "not", "prefixItems", "properties"])
    return {key: rng.choice([names, _EXTREMES, part(), "#/nothing", "#/properties/a", None])}


def grammar(rng):
    names = ["root", *(f"r{i}" for i in range(rng.randrange(6)))]

    def expression(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(names if rng.random() < 0.3 else _TERMINALS)
        parts = [expression(depth - 1) for _ in range(rng.randint(2, 3))]
        return f"({rng.choice([' ', ' | ']).join(parts)}){_repeat(rng)}"

    text = "".join(f"{name} ::= {expression(3)}\n" for name in names)
    at = rng.randrange(len(text))
    return text[:at] + rng.choice('"[({\\#\0') + text[at:] if rng.random() < 0.1 else text


def linked_schema(count, link=lambda target: target):
    """`count` definitions, each of which refers to the next."""
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": {"type": "null"}}}


def deep_schema(count):
    """It stays within the limit on references, and still overflows the compiler's stack."""

    def nest(target):
        for _ in range(100):
            target = {"items": target}
        return target

    return linked_schema(count, nest)


def linked_grammar(count, root="r0"):
    rules = "".join(f'r{i} ::= "x" r{i + 1}\n' for i in range(count))
    return f'root ::= {root}\n{rules}r{count} ::= "y"\n'


def costly_shape(rng):
    """A schema or a grammar, of a size on either side of its limits."""
    size = rng.choice([30, 300, 900, 3000, 7000]) + rng.randrange(50)
    wide = {f"k{i}": {"type": "string"} for i in range(size)}
    return rng.choice(
        [
            lambda: linked_schema(size),
            lambda: linked_schema(size, lambda target: {"properties": {"a": target}}),
            lambda: linked_schema(size, lambda target: {"allOf": [target, {"anyOf": [target]}]}),
            lambda: deep_schema(min(size, 990)),
            lambda: {"type": "object", "properties": wide, "additionalProperties": False},
            lambda: {"enum": list(range(50 * size))},
            lambda: {"type": "string", "pattern": f"^(a|b)*a(a|b){{{size}}}$"},
            lambda: {"type": "string", "pattern": "(" * size + "a" + ")*" * size},
            lambda: {"allOf": [{"pattern": regex(rng)} for _ in range(size // 10)]},
            lambda: linked_grammar(size),
            lambda: linked_grammar(size, root='"a"'),
            lambda: "root ::= " + '"a"? ' * 7 * size,
            lambda: "root ::= " + "(" * size + '"a"' + ")*" * size,
            lambda: "root ::= " + "root? " * (size // 30) + "[a-z] | [a-z]",
            lambda: f'root ::= ("a" root?){{1,{size}}} | root root',
            lambda: "[" * 30 * size,
        ]
    )()


def request(rng, costly_share):
    """A path and a body."""
    if rng.random() < costly_share:
        shape = costly_shape(rng)
    else:
        shape = rng.choice([schema, grammar, lambda _: {"pattern": regex(rng, 5)}])(rng)
    body = {"max_tokens": rng.choice([1, 16, 64]), "seed": 0, "stream": rng.random() < 0.3}
    body["messages"] = [{"role": "user", "content": "Hi"}]
    if isinstance(shape, str):
        return "/completion", body | {"prompt": "x", "grammar": shape, "n": rng.choice([1, 1, 3])}
    match rng.randrange(4):
        case 0:
            tools = [{"name": "f", "input_schema": shape}]
            return "/v1/messages", body | {"tools": tools, "tool_choice": {"type": "any"}}
        case 1:
            text = {"format": {"type": "json_schema", "schema": shape}}
            return "/v1/responses", body | {"input": "Hi", "text": text, "max_output_tokens": 16}
    return "/v1/chat/completions", body | {"json_schema": shape}


def _repeat(rng):
    least, more = rng.choice([1, 2, 30]), rng.choice([0, 1, 9, 1000, 10**9])
    return rng.choice(
        ["", "", "", "?", "*", "+", f"{{{least}}}", f"{{{least - 1},{least + more}}}"]
    )
