"""Checks that ten times the usual input costs the front end about ten times the time and memory.

Each case goes through the codec, from a request's bytes to its reply's. It needs no server and no weights.
"""

import ctypes
import gc
import re
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec
from transformers import AutoTokenizer

from loadtest.benchmarks.codec import QUESTION, SAMPLE_TEXT, SCHEMA, TOOLS, alternating_messages
from loadtest.faults.findings import Findings
from streamsvc.chat.codec import Codec
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.pipeline.model_files import CodecOptions, ModelFiles
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json, parse_request
from streamsvc.protocol.text import decode_json

Work = Callable[[], object]

_USUAL_SIZE = 100
_LARGE_SIZE = 1000
_MAX_RATIO = 15
_ROUNDS = 7
_MEMORY_CAP_BYTES = 2 * 2**30
_NOISE_BYTES = 4 * 2**20  # a rise this small can hide in memory that the allocators already hold


class _ResourceUse(NamedTuple):
    cpu_seconds: float
    peak_bytes: float  # the rise in resident memory, which counts the tokenizer's native allocations too


def _text(length: int) -> str:
    repeats = length // len(SAMPLE_TEXT) + 1
    return (SAMPLE_TEXT * repeats)[:length]


def _call_message(text: str, call_id: str = "a") -> Json:
    arguments = msgspec.json.encode({"text": text}).decode()
    call = {"id": call_id, "function": {"name": "write", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _call_and_result(text: str, call_id: str = "a") -> list[Json]:
    return [_call_message(text, call_id), {"role": "tool", "tool_call_id": call_id, "content": "Done."}]


def _tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name, "description": _text(300), "parameters": SCHEMA}}


def _serve(codec: Codec, body: bytes, output_ids: list[int]) -> None:
    """Do the front end's work for one request, whose model generates `output_ids`."""
    prompt = codec.encode(parse_request(decode_json(body)))
    codec.constraint(prompt)
    parser = codec.parser(prompt)
    for id in output_ids:
        msgspec.json.encode(parser.feed([id]))
    parser.finish()


def cases(codec: Codec, size: int) -> Iterator[tuple[str, Work]]:
    """Each case's name and work.

    A `size` of 100 is 100 kB of prompt, 100 messages, 50 tools or a 50 kB argument.
    """

    def case(messages: list[Json], output_ids: list[int] | None = None, **fields: object) -> Work:
        body = msgspec.json.encode({"messages": messages} | fields)
        return partial(_serve, codec, body, output_ids or [])

    yield "one long message", case([{"role": "user", "content": _text(size * 1000)}])
    yield "many messages", case(alternating_messages([_text(1000)] * (size + 1)))

    try:
        prompt_ids = codec.encode(parse_request({"messages": [QUESTION], "tools": TOOLS})).ids
    except RequestError:  # the model takes no tools, and the other cases all need them
        return

    tools = [_tool(f"tool_{n}") for n in range(size // 2)]
    yield "many tools", case([QUESTION], tools=tools, tool_choice="required")

    history = [message for n in range(size // 2) for message in _call_and_result(_text(1000), str(n))]
    yield "many calls", case([QUESTION, *history], tools=TOOLS)

    long_argument = _text(size * 500)
    yield "a long argument in the history", case([QUESTION, *_call_and_result(long_argument)], tools=TOOLS)

    answered = {
        "messages": [QUESTION, _call_message(long_argument)],
        "tools": TOOLS,
        "add_generation_prompt": False,
    }
    answered_ids = codec.encode(parse_request(answered)).ids
    output_ids = answered_ids[shared_length(prompt_ids, answered_ids) :]
    yield "a long argument in the output", case([QUESTION], output_ids, tools=TOOLS)


def _status_bytes(field: str) -> int:
    kilobytes = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kilobytes) * 1024


def _measure(work: Work) -> _ResourceUse:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak of resident memory
    resident_before = _status_bytes("VmRSS")
    start = time.process_time()
    work()
    cpu_seconds = time.process_time() - start
    return _ResourceUse(cpu_seconds, peak_bytes=_status_bytes("VmHWM") - resident_before)


def _median_use(uses: list[_ResourceUse]) -> _ResourceUse:
    return _ResourceUse(median(use.cpu_seconds for use in uses), median(use.peak_bytes for use in uses))


def _measure_alternately(usual: Work, large: Work) -> tuple[_ResourceUse, _ResourceUse]:
    usual_uses = []
    large_uses = []
    for _ in range(_ROUNDS):
        usual_uses.append(_measure(usual))
        large_uses.append(_measure(large))
    return _median_use(usual_uses), _median_use(large_uses)


def _tokenizer_time_ratio(model: str) -> float:
    """How many times longer the tokenizer alone takes for ten times the text.

    A tokenizer that doesn't split text into words merges all of it in one heap, which is worse than linear.
    The front end can't do better than its tokenizer, so this ratio may raise the limit on time.
    """
    encode = AutoTokenizer.from_pretrained(model).backend_tokenizer.encode_batch_fast
    usual = partial(encode, [_text(_USUAL_SIZE * 1000)])
    large = partial(encode, [_text(_LARGE_SIZE * 1000)])
    return median(_measure(large).cpu_seconds / _measure(usual).cpu_seconds for _ in range(_ROUNDS))


def run(model: str) -> Findings:
    codec = ModelFiles.find(model).load_codec(CodecOptions())
    gc.freeze()
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP_BYTES, _MEMORY_CAP_BYTES))

    findings = Findings()
    tokenizer_ratio = _tokenizer_time_ratio(model)
    findings.figures["the tokenizer alone, on one long text"] = f"{tokenizer_ratio:.1f} times the time"
    max_time_ratio = max(_MAX_RATIO, tokenizer_ratio * 1.2)

    case_pairs = zip(cases(codec, _USUAL_SIZE), cases(codec, _LARGE_SIZE), strict=True)
    for (name, usual_work), (_, large_work) in case_pairs:
        usual, large = _measure_alternately(usual_work, large_work)
        time_ratio = large.cpu_seconds / usual.cpu_seconds
        memory_ratio = large.peak_bytes / max(usual.peak_bytes, _NOISE_BYTES)
        findings.figures[name] = (
            f"{time_ratio:.1f} times the time ({large.cpu_seconds * 1e3:.0f} ms),"
            f" {memory_ratio:.1f} times the memory ({large.peak_bytes / 1e6:.0f} MB)"
        )
        findings.check(time_ratio <= max_time_ratio, f"{name}: time grows faster than size")
        findings.check(memory_ratio <= _MAX_RATIO, f"{name}: memory grows faster than size")
    return findings
