"""Small messages and a tool, which are rendered to learn what a template does with them.

Each text is a bird's name. No template has those words of its own, so they can be searched for in the result.
"""

from streamsvc.protocol.request import Json

SYSTEM: Json = {"role": "system", "content": "Kestrel"}
QUESTION: Json = {"role": "user", "content": "Lapwing"}
ANSWER: Json = {"role": "assistant", "content": "Merlin"}
FOLLOW_UP: Json = {"role": "user", "content": "Nuthatch"}
REASONING = "Osprey"
PREAMBLE = "Petrel"

TOOL_WORD = "quail"
TOOL_NAME = f"find_{TOOL_WORD}"
PARAMETER = "place"
PARAMETER_DESCRIPTION = "Redstart"


def tool(parameter: str = PARAMETER) -> Json:
    schema = {
        "type": "object",
        "properties": {parameter: {"type": "string", "description": PARAMETER_DESCRIPTION}},
        "required": [parameter],
    }
    function = {"name": TOOL_NAME, "description": "Finds it.", "parameters": schema}
    return {"type": "function", "function": function}


def call_message(*arguments: Json | str) -> Json:
    """An assistant's message that calls the tool once with each of `arguments`."""
    calls = [
        {"id": _call_id(index), "type": "function", "function": {"name": TOOL_NAME, "arguments": given}}
        for index, given in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result_message(content: str, call_index: int = 0) -> Json:
    return {"role": "tool", "tool_call_id": _call_id(call_index), "name": TOOL_NAME, "content": content}


def _call_id(index: int) -> str:
    """Some templates insist on ids of nine letters and digits."""
    return f"call0000{index}"


ARGUMENTS: Json = {PARAMETER: "Siskin"}
CALL = call_message(ARGUMENTS)
RESULT = result_message("Teal")
