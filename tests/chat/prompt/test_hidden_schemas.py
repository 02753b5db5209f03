"""What pydantic and zod put behind references and in unions reaches the model, in bounded space."""

import json
import random
from copy import deepcopy
from enum import Enum, IntEnum
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from streamsvc import RequestError
from tests.families import having, only, user

HIDING = only("tiny-gemma4", "gemma4", "gemma4/31b-2026-07", "gpt-oss")
ENUM = {"type": "string", "enum": ["celsius", "kelvin"]}
NULL = {"type": "null"}


class Unit(Enum):
    celsius = "celsius"
    kelvin = "kelvin"


class Floor(IntEnum):
    top = 4711


class Address(BaseModel):
    street: str
    type: Literal["cottage", "tower"]


class Guest(BaseModel):
    surname: str
    diet: Literal["vegan", "any food"] | None = None


class Cat(BaseModel):
    kind: Literal["feline"]
    lives: int


class Dog(BaseModel):
    breed: str


class Pet(BaseModel):
    nickname: str


class Booking(BaseModel):
    address: Address = Field(description="Whereabouts")
    unit: Unit | None = None
    guests: list[Guest] | None
    animal: Cat | Dog | None
    pets: dict[str, Pet]
    floor: Floor


class Tree(BaseModel):
    label: str
    branches: list["Tree"]


def tools_of(parameters):
    function = {"name": "book", "description": "Books it.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def object_of(definitions=None, **properties):
    return {"type": "object", "properties": properties} | ({"$defs": definitions} if definitions else {})


def reference(name):
    return {"$ref": f"#/$defs/{name}"}


def prompt_of(family, parameters):
    return family.prompt([user("Hi")], tools=tools_of(parameters))


def missing(prompt, words):
    return [word for word in words.split() if word not in prompt]


@HIDING
def test_a_pydantic_model_is_shown(family):
    tools = tools_of(Booking.model_json_schema())
    sent = deepcopy(tools)
    prompt = family.codec.encode([user("Hi")], tools=tools)
    words = "Whereabouts street cottage kelvin surname vegan feline lives breed nickname 4711"
    assert missing(family.marked(prompt.ids), words) == []
    assert prompt.request.tools == sent
    assert missing(prompt_of(family, Tree.model_json_schema()), "label branches Tree") == []


@HIDING
def test_a_reference_reads_as_its_target_written_in_place(family):
    inner = object_of(unit=ENUM) | {"required": ["unit"]}
    expected = prompt_of(family, object_of(a=inner, b=ENUM))
    definitions = {
        "x/y": ENUM,
        "alias": reference("x~1y"),
        "inner": inner | object_of(unit=reference("alias")),
    }
    for schema in (
        object_of(definitions, a=reference("inner"), b=reference("alias")),
        object_of(a=inner, b={"$ref": "#/properties/a/properties/unit"}),
        {"$ref": "#/definitions/all", "definitions": {"all": object_of(a=inner, b=ENUM)}},
    ):
        assert prompt_of(family, schema) == expected


@HIDING
@pytest.mark.parametrize(
    "optional",
    [
        {"anyOf": [ENUM, NULL]},
        {"anyOf": [NULL, reference("unit")], "default": None},
        {"oneOf": [reference("unit"), NULL]},
        {"allOf": [reference("unit")]},
        {"anyOf": [{"allOf": [reference("unit")]}, NULL]},
        {"anyOf": [{"anyOf": [{"not": {}}, ENUM]}, NULL]},
        {"anyOf": [ENUM, {"type": "integer"}, NULL]},
        {"type": ["string", "null"], "enum": ["celsius", "kelvin", None]},
    ],
)
def test_an_optional_enum_is_shown_at_any_depth(family, optional):
    for parameter in (optional, object_of(inner=optional), {"type": "array", "items": optional}):
        prompt = prompt_of(family, object_of({"unit": ENUM}, unit=parameter))
        assert missing(prompt, "celsius kelvin") == []


@only("gemma4", "gpt-oss")
def test_null_is_shown_in_the_templates_own_words(family):
    schema = object_of(
        unit={"anyOf": [ENUM, NULL], "default": None}, days={"anyOf": [{"type": "integer"}, NULL]}
    )
    prompt = prompt_of(family, schema).replace('⟦<|"|>⟧', '"')
    expected = {
        "gemma4": 'days:{nullable:true,type:"INTEGER"},'
        'unit:{enum:["celsius","kelvin"],nullable:true,type:"STRING"}',
        "gpt-oss": 'unit?: "celsius" | "kelvin" | \nnull,\ndays?: integer | null,\n',
    }
    assert expected[family.name] in prompt


@having("qwen3", "qwen3-xml", "glm", "llama3", variants=False)
def test_a_template_that_shows_schemas_whole_keeps_the_reference_ids(family):
    tools = tools_of(Booking.model_json_schema())
    assert family.codec.encode([user("Hi")], tools=tools).ids == family.reference([user("Hi")], tools=tools)


@HIDING
def test_a_schema_that_needs_no_inlining_keeps_the_reference_ids(family):
    properties = {
        "unit": ENUM,
        "days": {"type": ["integer", "null"]},
        "rooms": {"type": "array", "items": object_of(size={"type": "integer", "enum": [1, 2]})},
        "anyOf": {"type": "string", "default": "x", "examples": [reference("unit")]},
    }
    if family.name == "gpt-oss":
        properties["either"] = {"oneOf": [ENUM, NULL]}
    else:
        properties["several"] = {"type": "array", "items": {"anyOf": [ENUM, NULL]}}
    tools = tools_of(object_of({"unit": ENUM}, **properties) | {"anyOf": [{"required": ["unit"]}]})
    assert family.codec.encode([user("Hi")], tools=tools).ids == family.reference([user("Hi")], tools=tools)


def nested_arrays(innermost, depth):
    return {"type": "array", "items": nested_arrays(innermost, depth - 1)} if depth else innermost


@only("tiny-gemma4", "gemma4", "gpt-oss")
@pytest.mark.parametrize(
    ("count", "define"),
    [
        (1000, lambda following: object_of(next=following)),
        (1000, lambda following: following),
        (1000, lambda following: {"anyOf": [following, NULL]}),
        (60, lambda following: object_of(left=following, right=following)),
        (60, lambda following: {"allOf": [following, following]}),
        (1, lambda following: object_of(again=following, root={"$ref": "#"})),
        (20, lambda following: nested_arrays(following, 38)),
        (20, lambda following: nested_arrays(following, 90)),
    ],
    ids=["chain", "aliases", "optionals", "doubling", "doubling-all", "cycle", "deep", "deeper"],
)
def test_inlining_is_bounded(family, count, define):
    definitions = {f"d{index}": define(reference(f"d{(index + 1) % count}")) for index in range(count)}
    schema = object_of(definitions | {"unit": ENUM}, first=reference("d0"), last=reference("unit"))
    prompt = prompt_of(family, schema)
    assert "kelvin" in prompt
    assert len(prompt) < 2 * (len(json.dumps(schema)) + 2**15)


@only("tiny-gemma4", "gemma4", "gpt-oss")
def test_a_malformed_schema_is_rendered_or_refused(family):
    generator = random.Random(0)
    keywords = ["$ref", "anyOf", "oneOf", "allOf", "type", "enum", "const", "items", "properties"]
    keywords += ["required", "description", "default"]
    leaves = [None, True, 1, "null", "object", "#", "#/$defs/a", "#/none", [], {}, NULL, ENUM, reference("a")]

    def value(depth):
        if not depth or generator.random() < 0.3:
            return generator.choice(leaves)
        if generator.random() < 0.4:
            return [value(depth - 1), value(depth - 1)]
        return {keyword: value(depth - 1) for keyword in generator.sample(keywords, 3)}

    rendered = 0
    for _ in range(200):
        at_root = {generator.choice(keywords): value(2)}
        try:
            rendered += "book" in prompt_of(family, object_of({"a": value(3)}, x=value(4)) | at_root)
        except RequestError as error:
            assert error.code == "template_error"
    assert rendered > 100
