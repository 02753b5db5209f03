"""The code in docs/guides/adding-a-format.md works as it is printed."""

import re
from pathlib import Path

from streamsvc.chat.formats import FORMATS

GUIDE = Path(__file__).parents[3] / "docs/guides/adding-a-format.md"


def run(source):
    """The names that the source defines."""
    namespace = {}
    exec(compile(source, GUIDE.name, "exec"), namespace)
    return namespace


def test_the_guides_format_parses_a_call_in_the_guides_test(monkeypatch, tmp_path):
    module_source, test_source = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    format = run(module_source)["FORMAT"]
    monkeypatch.setitem(FORMATS, format.name, format)
    run(test_source)["test_a_toy_call"](tmp_path)
