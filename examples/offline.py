"""A stream and a batch of structured answers, with no server: `python examples/offline.py [MODEL]`."""

import json
import sys

from streamsvc import LLM, Content

MOOD = {"enum": ["positive", "negative"]}
SCHEMA = {"type": "object", "properties": {"mood": MOOD}, "required": ["mood"], "additionalProperties": False}
REVIEWS = ["I loved every minute.", "It broke on the first day."]

with LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for frame in llm.stream([{"role": "user", "content": "Why is the sky blue?"}], max_tokens=40):
        if isinstance(frame, Content):
            print(frame.text, end="", flush=True)
    print()

    batch = [[{"role": "user", "content": f"Give this review's mood as JSON: {text}"}] for text in REVIEWS]
    format = {"type": "json_schema", "json_schema": {"name": "mood", "schema": SCHEMA}}
    for text, reply in zip(REVIEWS, llm.chat(batch, response_format=format), strict=True):
        print(text, json.loads(reply.content)["mood"])
