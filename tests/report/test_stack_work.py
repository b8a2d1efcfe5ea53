"""What samples of the training thread's stack say of the libraries that a line has called."""

import pytest

from tmon.events import StackFrame
from tmon.stacks.work import busiest_library_function, work_in

INSTALLED = "/env/lib/python3.11/site-packages"
USERS_LINE = StackFrame("/exp/train.py", 8, "<module>")


def sample(*library_functions):
    """The user's line has called these, outermost first, and the last has called torch."""
    calls = [StackFrame(f"{INSTALLED}/anything/loop.py", 1, name) for name in reversed(library_functions)]
    return work_in([StackFrame(f"{INSTALLED}/torch/optim/adam.py", 1, "step"), *calls, USERS_LINE], (), False)


@pytest.mark.parametrize(
    ("seconds_by_calls", "function"),
    [
        ({("fit", "save", "write"): 6, ("fit", "log"): 4}, "write"),
        ({("fit", "save", "write"): 4, ("fit", "save", "copy"): 3, ("fit", "log"): 3}, "save"),
        ({("fit", "save"): 5, ("fit", "log"): 5}, "fit"),
        ({("fit", "save", "wrapper"): 1}, "save"),
        ({("fit",): 4, (): 6}, ""),
    ],
)
def test_the_innermost_library_function_with_most_of_a_lines_time_is_named(seconds_by_calls, function):
    samples = {sample(*calls): seconds for calls, seconds in seconds_by_calls.items()}
    assert {each.line for each in samples} == {USERS_LINE}
    assert busiest_library_function(samples) == function


def test_a_line_that_calls_only_torch_has_torchs_function_instead():
    assert (sample().library_calls, sample().inside) == ((), "step")
