"""Code written for PyTorch gives the same results after its imports are changed."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from support import run_python

HERE = Path(__file__).parent
SCRIPTS = sorted((HERE / "scripts").glob("*.py"))
EXPRESSIONS = [
    line for line in (HERE / "expressions.txt").read_text().splitlines() if line and line[0] != "#"
]


def with_helpers(path):
    return (HERE / "prelude.py").read_text() + re.sub(
        "from prelude import .*", "", path.read_text()
    )


def run_faltung(source):
    source = re.sub(r"^import torch$", "import faltung as torch", source, flags=re.MULTILINE)
    source = re.sub(r"^(import|from) torch\b", r"\1 faltung", source, flags=re.MULTILINE)
    return run_python(source, cwd=HERE).stdout


def run_pytorch(source):
    return run_python(source, python=os.environ["FALTUNG_TEST_PYTORCH"], cwd=HERE).stdout


def losses(output):
    return np.array(output.split(), float)


@pytest.mark.pytorch
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_training_script_gives_pytorchs_losses_step_by_step(script):
    source = with_helpers(script)
    actual, expected = losses(run_faltung(source)), losses(run_pytorch(source))
    assert len(expected) >= 10
    np.testing.assert_allclose(actual, expected, rtol=1e-3, equal_nan=False)


@pytest.mark.pytorch
def test_loaders_optimisers_and_schedules_behave_as_pytorchs():
    source = (HERE / "loops.py").read_text()
    actual, expected = json.loads(run_faltung(source)), json.loads(run_pytorch(source))
    assert len(expected) >= 150
    assert actual == expected


@pytest.fixture(scope="module")
def outcomes():
    source = with_helpers(HERE / "evaluate.py") + f"\nreport({EXPRESSIONS!r})"
    return [
        json.loads(run(source).replace("faltung.", "torch.")) for run in (run_faltung, run_pytorch)
    ]


@pytest.mark.pytorch
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_has_pytorchs_dtype_shape_values_and_gradient(expression, outcomes):
    actual, expected = (outcome[expression] for outcome in outcomes)
    assert [part["kind"] for part in actual] == [part["kind"] for part in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours["values"], theirs["values"], rtol=1e-4, atol=1e-5)
