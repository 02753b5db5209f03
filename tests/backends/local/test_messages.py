"""The framing of messages from the engine's process."""

from streamsvc.backends.interface import Output
from streamsvc.backends.local.messages import StepOutputs, pack, unpack_events


def test_steps_that_arrive_together_are_merged():
    first = StepOutputs({0: Output([1]), 1: Output([5], "stop")})
    second = StepOutputs({0: Output([2], "length", 16), 2: "bad"})
    third = StepOutputs({3: Output([9])})
    data = pack(first) + pack(second) + pack(third)

    received = bytearray(data[:-1])
    merged = StepOutputs({0: Output([1, 2], "length", 16), 1: Output([5], "stop"), 2: "bad"})
    assert unpack_events(received) == [merged]
    received += data[-1:]
    assert unpack_events(received) == [third]
