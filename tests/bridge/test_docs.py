"""The page about PyTorch runs from top to bottom."""

import re
from pathlib import Path

from support import run_python

PAGE = Path(__file__).parents[2] / "docs" / "with-pytorch.md"


def test_its_code_runs(tmp_path):
    text = PAGE.read_text(encoding="utf-8")
    blocks = re.findall(r"<!-- needs PyTorch -->\n```python\n(.*?)```", text, re.DOTALL)
    assert len(blocks) == text.count("```python")
    run_python("\n".join(blocks), cwd=tmp_path)
