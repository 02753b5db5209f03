"""A tool loop over the WebSocket: the model reasons, calls a tool, reads its result and answers.

make run                                      # serves HuggingFaceTB/SmolLM3-3B
.venv/bin/python examples/tool_loop.py [URL]  # in another terminal
"""

import asyncio
import json
import sys

from streamsvc import Client, Content, Reasoning, fold

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Get the current weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
            },
            "strict": True,
        },
    }
]
HEADINGS = {Reasoning: "Reasoning", Content: "Answer"}


def get_weather(city: str) -> str:
    return f"It is sunny in {city}."


async def stream_reply(client, messages):
    """Print the reasoning and the answer as they come, each under its heading."""
    frames = []
    heading = None
    async for frame in client.stream(messages, tools=TOOLS):
        frames.append(frame)
        if isinstance(frame, Reasoning | Content):
            if heading != HEADINGS[type(frame)]:
                if heading:
                    print("\n")
                heading = HEADINGS[type(frame)]
                print(f"[{heading}]")
            print(frame.text, end="", flush=True)
    if heading:
        print("\n")
    return fold(frames)


async def main(url: str = "ws://127.0.0.1:8000") -> None:
    messages = [
        {"role": "system", "content": "You are a helpful assistant. Think briefly before you act."},
        {"role": "user", "content": "What is the weather in Paris?"},
    ]
    async with Client(url) as client:
        while True:
            reply = await stream_reply(client, messages)
            if reply.finish_reason != "tool_calls":
                return
            messages.append(reply.message)
            for call in reply.tool_calls:
                print(f"[Call]\n{call.name}({call.arguments})\n")
                result = get_weather(**json.loads(call.arguments))  # `strict` holds them to the schema
                print(f"[Result]\n{result}\n")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


asyncio.run(main(*sys.argv[1:]))
