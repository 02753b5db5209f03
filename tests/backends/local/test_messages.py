"""The framing of messages from the engine's process."""

from streamsvc.backends.interface import Output
from streamsvc.backends.local.messages import StepOutputs, pack, unpack_events


def test_steps_that_arrive_together_are_merged():
    first = StepOutputs({0: Output([1]), 1: Output([5], "stop"), 2: Output([7])})
    second = StepOutputs({0: Output([2], "length", 16), 2: Output([], grammar_error="bad")})
    third = StepOutputs({3: Output([9])})
    data = pack(first) + pack(second) + pack(third)

    received = bytearray(data[:-1])
    failed = Output([7], grammar_error="bad")  # the token before the error is kept
    merged = StepOutputs({0: Output([1, 2], "length", 16), 1: Output([5], "stop"), 2: failed})
    assert unpack_events(received) == [merged]
    received += data[-1:]
    assert unpack_events(received) == [third]
