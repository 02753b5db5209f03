"""The codec's cost grows in proportion to its input. Function calls stand for time, which is noisy."""

import sys
import tracemalloc

import jinja2
import pytest

from loadtest.faults import scaling
from streamsvc.chat.template.early_break import break_idle_loops
from tests import tiny
from tests.families import only


def count_calls(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    work()
    sys.setprofile(None)
    return len(calls)


def peak_bytes(work):
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


@only(*(f"tiny-{name}" for name in tiny.TOKENS), "gemma4", "gemma4/31b-2026-07")
def test_ten_times_the_input_takes_ten_times_the_calls_and_memory(family):
    codec = family.inner_codec
    for (name, small), (_, large) in zip(scaling.cases(codec, 2), scaling.cases(codec, 20), strict=True):
        for cost in (count_calls, peak_bytes):
            small_cost = cost(small)
            assert cost(large) < 14 * small_cost, (name, cost.__name__)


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
def test_a_template_loop_ends_early_only_if_its_later_rounds_would_do_nothing(body, ends_early):
    source = "{% set ns = namespace(done=false) %}{% for x in items %}" + body + "{% endfor %}"
    items = [{"n": n, "done": n == 2} for n in range(6)]
    jinja = jinja2.Environment()
    tree = jinja.parse(source)
    break_idle_loops(tree)
    rest = iter(items)
    assert jinja.from_string(tree).render(items=rest) == jinja.from_string(source).render(items=items)
    assert bool(list(rest)) == ends_early
