"""Follows docs/guides/adding-an-architecture.md, with the code and the table entries that it shows."""

import ast
import re
import runpy
from pathlib import Path

from streamsvc.engine.models import ARCHITECTURES
from tests.engine.checkpoints import TINY_MODELS, engine_over, generate, greedy, load_runner, write_checkpoint

GUIDE = Path(__file__).parents[3] / "docs/guides/adding-an-architecture.md"


def test_the_guides_architecture_runs_on_the_fast_path_and_agrees_with_transformers(tmp_path, monkeypatch):
    guide = GUIDE.read_text()
    (source,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    class_name, tiny_model = re.findall(r'`"seed_oss": (.*?)`', guide)
    (tmp_path / "seed_oss.py").write_text(source)
    module = runpy.run_path(tmp_path / "seed_oss.py")
    monkeypatch.setitem(ARCHITECTURES, "seed_oss", module[class_name])
    monkeypatch.setitem(TINY_MODELS, "seed_oss", ast.literal_eval(tiny_model))

    model = write_checkpoint(tmp_path, "seed_oss")
    runner = load_runner(tmp_path)
    assert runner.shares_pages  # it is not the fallback's runner
    prompt = list(range(20))
    assert generate(engine_over(runner), [prompt], 8) == [greedy(model, prompt, 8)]
