"""Small conversations that a template is tried on at load, to learn what it does.

Each text is a word that no template has of its own, so it can be looked for in the result.
"""

from streamsvc.protocol.request import Json

SYSTEM: Json = {"role": "system", "content": "Kestrel"}
QUESTION: Json = {"role": "user", "content": "Lapwing"}
ANSWER: Json = {"role": "assistant", "content": "Merlin"}
FOLLOW_UP: Json = {"role": "user", "content": "Nuthatch"}
REASONING = "Osprey"
TOOL_WORD = "quail"
TOOL_NAME = f"find_{TOOL_WORD}"


def tool(parameter: str = "place") -> Json:
    schema = {"type": "object", "properties": {parameter: {"type": "string", "description": "Redstart"}}}
    function = {
        "name": TOOL_NAME,
        "description": "Finds it.",
        "parameters": schema | {"required": [parameter]},
    }
    return {"type": "function", "function": function}


def calling(*arguments: Json | str) -> Json:
    calls = [
        # Some templates insist on ids of nine letters and digits.
        {"id": f"call0000{n}", "type": "function", "function": {"name": TOOL_NAME, "arguments": given}}
        for n, given in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(content: str, n: int = 0) -> Json:
    return {"role": "tool", "tool_call_id": f"call0000{n}", "name": TOOL_NAME, "content": content}


ARGUMENTS: Json = {"place": "Siskin"}
CALL = calling(ARGUMENTS)
RESULT = result("Teal")
