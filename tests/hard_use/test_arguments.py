"""Whatever the public API is given, only the documented exceptions come out, in words of its own.

The calls run in a process with a memory cap, where a huge size fails instead of being served.
"""

import functools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hard_use.awkward import fault, quietly, values_for
from hard_use.calls import public_calls
from hard_use.limits import MIB, attempting, cap_memory, is_thorough, linux, run_alone

pytestmark = linux
_PLAIN_TENSOR = re.compile(r"(floats|indices)\([\d, ]*\)")


def _working_calls():
    with quietly():
        calls = [(call, call.working_arguments()) for call in public_calls()]
    unusable = [call.name for call, arguments in calls if arguments is None]
    assert not unusable, f"calls.py needs working arguments for {unusable}"
    cap_memory(200 * MIB)
    return calls


def _one_at_a_time(step):
    codes = [
        call.code(arguments | {slot: value})
        for call, arguments in _working_calls()
        for slot in call.slots
        for value in values_for(slot)
    ]
    assert len(codes) > 40_000
    faults = []
    for code in codes[::step]:
        attempting(code)
        faults += [f"{code}: {found}"] if (found := fault(code)) else []
    assert not faults, "\n".join(faults)


def _several_at_once(examples):
    calls = [(c, arguments) for c, arguments in _working_calls() if any(map(values_for, c.slots))]

    @st.composite
    def codes(draw):
        call, arguments = calls[draw(st.integers(0, 2**32)) * 7919 % len(calls)]
        slots = st.sampled_from([slot for slot in call.slots if values_for(slot)])
        for slot in draw(st.lists(slots, min_size=2, max_size=4)):
            arguments = arguments | {slot: draw(_values(slot))}
        return call.code(arguments)

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(codes())
    def check(code):
        attempting(code)
        assert fault(code) is None

    check()


@functools.cache
def _values(slot):
    listed = values_for(slot)
    options = [st.sampled_from(listed)]
    if "floats()" in listed:
        shapes = st.lists(st.integers(0, 5), max_size=5).map(lambda sizes: str(sizes)[1:-1])
        dtypes = st.sampled_from(["", ".double()", ".long()", ".bfloat16()", ".byte()", ".bool()"])
        options.append(st.builds("floats({}){}".format, shapes, dtypes))
    if "2**40" in listed:
        sizes = st.integers(-9, 9) | st.integers(2**31 - 2, 2**70) | st.integers(-(2**70), -(2**31))
        options.append(sizes.map(str))
    return st.one_of(options)


@pytest.mark.gpu
def test_each_tensor_on_another_device_than_the_rest(gpu):
    faults = []
    for call in list(public_calls())[:: 1 if is_thorough() else 10]:
        with quietly():
            arguments = call.working_arguments()
        tensors = [slot for slot, code in arguments.items() if _PLAIN_TENSOR.fullmatch(code)]
        for slot in tensors if len(tensors) > 1 or call.stages > 1 else ():
            code = call.code(arguments | {slot: f"{arguments[slot]}.cuda()"})
            faults += [f"{code}: {found}"] if (found := fault(code)) else []
    assert not faults, "\n".join(faults)


def test_each_parameter_with_each_awkward_value():
    run_alone(_one_at_a_time, 1 if is_thorough() else 7)


def test_several_awkward_values_at_once():
    run_alone(_several_at_once, 10_000 if is_thorough() else 500)
