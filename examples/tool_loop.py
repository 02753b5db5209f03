"""A tool loop over the WebSocket.

streamsvc serve Qwen/Qwen3-0.6B
python examples/tool_loop.py [URL]
"""

import asyncio
import json
import sys

from streamsvc import Client, Content, Frame, Reasoning, fold

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY, "strict": True}}]


def get_weather(city: str) -> str:
    return f"It is sunny in {city}."


async def main(url: str = "ws://127.0.0.1:8000") -> None:
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    async with Client(url) as client:
        while True:
            frames: list[Frame] = []
            async for frame in client.stream(messages, tools=TOOLS):
                frames.append(frame)
                if isinstance(frame, Reasoning | Content):
                    print(frame.text, end="", flush=True)
            print()
            reply = fold(frames)
            if reply.finish_reason != "tool_calls":
                return
            messages.append(reply.message)
            for call in reply.tool_calls:
                result = get_weather(**json.loads(call.arguments))  # `strict` vouches for them
                print(f"{call.name}({call.arguments}) -> {result}")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


asyncio.run(main(*sys.argv[1:]))
