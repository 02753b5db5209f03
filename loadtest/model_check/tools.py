"""The tools that checks offer. All offer the same list, so that their prompts share a cached prefix."""

from streamsvc.protocol.request import Json


def _tool(name: str, description: str, parameter: str) -> Json:
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("read_file", "Read a file.", "path"),
    _tool("get_weather", "Get the weather in one city.", "city"),
]
