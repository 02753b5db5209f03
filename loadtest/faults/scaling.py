"""What ten times the usual input costs the front end, from a request's bytes to its reply's. No weights."""

import ctypes
import gc
import re
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import msgspec
from transformers import AutoTokenizer

from loadtest.benchmarks.codec import QUESTION, SAMPLE, TOOLS
from loadtest.faults.findings import Findings
from streamsvc.chat.codec import Codec
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.pipeline.model_files import CodecOptions, ModelFiles
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json, parse_request
from streamsvc.protocol.text import decode_json

Work = Callable[[], object]

MEMORY_CAP = 2 * 2**30
_MOST_RATIO, _ROUNDS = 15, 7
_NOISE_BYTES = 4 * 2**20  # memory that the allocators already hold hides about this much


def _text(size: int) -> str:
    return (SAMPLE * (size // len(SAMPLE) + 1))[:size]


def _writing(text: str, id: str = "a") -> Json:
    call = {
        "id": id,
        "function": {"name": "write", "arguments": msgspec.json.encode({"text": text}).decode()},
    }
    return {"role": "assistant", "tool_calls": [call]}


def _turn(text: str, id: str = "a") -> list[Json]:
    return [_writing(text, id), {"role": "tool", "tool_call_id": id, "content": "Done."}]


def _serve(codec: Codec, body: bytes, output: list[int]) -> None:
    prompt = codec.encode(parse_request(decode_json(body)))
    codec.constraint(prompt)
    parser = codec.parser(prompt)
    for id in output:
        msgspec.json.encode(parser.feed([id]))
    parser.finish()


def cases(codec: Codec, size: int) -> Iterator[tuple[str, Work]]:
    """A `size` of 100 is usual: 100 kB of prompt, 100 messages, 50 tools, 50 kB of arguments."""

    def case(messages: list[Json], output: list[int] | None = None, **fields: object) -> Work:
        return partial(_serve, codec, msgspec.json.encode({"messages": messages} | fields), output or [])

    yield "one long message", case([{"role": "user", "content": _text(size * 1000)}])
    chat = [{"role": ("user", "assistant")[n % 2], "content": _text(1000)} for n in range(size + 1)]
    yield "many messages", case(chat)
    try:
        opened = codec.encode(parse_request({"messages": [QUESTION], "tools": TOOLS})).ids
    except RequestError:  # it takes no tools
        return
    described = {"description": _text(300), "parameters": TOOLS[0]["function"]["parameters"]}  # type: ignore[index]
    tools = [{"type": "function", "function": {"name": f"tool_{n}"} | described} for n in range(size // 2)]
    yield "many tools", case([QUESTION], tools=tools, tool_choice="required")
    turns = [message for n in range(size // 2) for message in _turn(_text(1000), str(n))]
    yield "many calls", case([QUESTION, *turns], tools=TOOLS)
    yield "a long argument in the history", case([QUESTION, *_turn(_text(size * 500))], tools=TOOLS)
    written = {"messages": [QUESTION, _writing(_text(size * 500))], "tools": TOOLS}
    whole = codec.encode(parse_request(written | {"add_generation_prompt": False})).ids
    shared = shared_length(opened, whole)
    yield "a long argument in the output", case([QUESTION], whole[shared:], tools=TOOLS)


def _cost(work: Work) -> tuple[float, int]:
    """CPU seconds, and the peak's rise in resident bytes, which counts the tokenizer's too."""

    def resident(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = resident("VmRSS"), time.process_time()
    work()
    return time.process_time() - began, resident("VmHWM") - before


def _tokenizers_growth(model: str) -> float:
    """One that doesn't split text into words merges it all in one heap, which is more than linear."""
    encode = AutoTokenizer.from_pretrained(model).backend_tokenizer.encode_batch_fast
    usual, large = (partial(encode, [_text(size)]) for size in (100_000, 1_000_000))
    return median(_cost(large)[0] / _cost(usual)[0] for _ in range(_ROUNDS))


def run(model: str) -> Findings:
    codec, findings = ModelFiles.find(model).load_codec(CodecOptions()), Findings()
    gc.freeze()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    own = _tokenizers_growth(model)
    findings.figures["the tokenizer alone, on one long text"] = f"{own:.1f} times the time"
    for (name, usual), (_, large) in zip(cases(codec, 100), cases(codec, 1000), strict=True):
        rounds = [(*_cost(usual), *_cost(large)) for _ in range(_ROUNDS)]
        seconds, size, large_seconds, large_size = map(median, zip(*rounds, strict=True))
        slower, bigger = large_seconds / seconds, large_size / max(size, _NOISE_BYTES)
        findings.figures[name] = (
            f"{slower:.1f} times the time ({large_seconds * 1e3:.0f} ms),"
            f" {bigger:.1f} times the memory ({large_size / 1e6:.0f} MB)"
        )
        findings.check(slower <= max(_MOST_RATIO, own * 1.2), f"{name}: time grows faster than size")
        findings.check(bigger <= _MOST_RATIO, f"{name}: memory grows faster than size")
    return findings
