"""What the test modules share."""

from support.arrays import LAYOUTS, arrays, as_array, as_tensor, floats, lay_out, sample, shapes
from support.compare import assert_close, assert_equal, check_op
from support.runtime import assert_same_bits_on_any_threads, run_python, run_pytorch, threads

__all__ = [
    "LAYOUTS",
    "arrays",
    "as_array",
    "as_tensor",
    "assert_close",
    "assert_equal",
    "assert_same_bits_on_any_threads",
    "check_op",
    "floats",
    "lay_out",
    "run_python",
    "run_pytorch",
    "sample",
    "shapes",
    "threads",
]
