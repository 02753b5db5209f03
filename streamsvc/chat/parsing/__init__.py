"""Turns generated ids into frames. Start with `parser.py`, and then `state_machine.py`.

parser           decodes each id to text or a marker (`marker_table`), and appends it to the scanner
scanner          lets a generator read that input, and suspends the generator when the input runs out
state_machine    is that generator. It follows a format's `syntax`, and writes to the next two.
text_writer      trims the reasoning and the answer, and finds stop strings
call_builder     collects one tool call
frame_writer     numbers and merges the frames that those two produce
"""
