import sys
import tracemalloc

import jinja2
import pytest

from loadtest.faults import scaling
from streamsvc.chat.template.early_break import break_idle_loops
from tests import tiny
from tests.families import only


def calls_and_bytes(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    work()
    sys.setprofile(None)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return len(calls), peak


@only(*(f"tiny-{name}" for name in tiny.TOKENS), "gemma4", "gemma4/31b-2026-07")
def test_ten_times_the_input_takes_ten_times_the_calls_and_memory(family):
    codec = family.inner_codec
    for (name, small), (_, large) in zip(scaling.cases(codec, 2), scaling.cases(codec, 20), strict=True):
        ratios = [b / a for a, b in zip(calls_and_bytes(small), calls_and_bytes(large), strict=True)]
        assert max(ratios) < 14, name


@pytest.mark.parametrize(
    ("body", "ends_early"),
    [
        ("{% if not ns.done %}{{ x.n }}{% set ns.done = x.done %}{% endif %}", True),
        ("{% if ns.done %}{% elif x.done %}{% set ns.done = true %}{% else %}{{ x.n }}{% endif %}", True),
        ("{% if not ns.done %}{% set ns.done = x.done %}{% else %}{{ x.n }}{% endif %}", False),
        ("{% if not ns.done %}{% set ns.done = x.done %}{% endif %}{{ x.n }}", False),
        ("{% if not x.done %}{{ x.n }}{% endif %}", False),
        ("{% if not loop.first %}{{ x.n }}{% endif %}", False),
    ],
)
def test_only_loops_that_can_do_no_more_end_early(body, ends_early):
    source = "{% set ns = namespace(done=false) %}{% for x in items %}" + body + "{% endfor %}"
    items, jinja = [{"n": n, "done": n == 2} for n in range(6)], jinja2.Environment()
    break_idle_loops(tree := jinja.parse(source))
    rest = iter(items)
    assert jinja.from_string(tree).render(items=rest) == jinja.from_string(source).render(items=items)
    assert bool(list(rest)) == ends_early
