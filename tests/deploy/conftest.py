"""Fixtures for the tests of recorded models."""

import pytest

from support.recorded import frozen_file, onnx_file


@pytest.fixture(params=[frozen_file, onnx_file])
def record(request):
    """Runs a test on each kind of file."""
    return request.param
