"""The job's `gc.collect` and `os.fork` work as usual while a thread of the probe's is collecting."""

import contextlib
import gc
import os
import threading
import time
import weakref

import pytest

from tmon.common.threads import HiddenThread
from tmon.probe.hooks import collector

COLLECT = gc.collect


class Cycle:
    def __init__(self):
        self.cycle = self


@pytest.fixture(autouse=True)
def guard():
    # The guard does not cover the time in other callbacks, and Hypothesis leaves one behind.
    others = list(gc.callbacks)
    gc.callbacks.clear()
    guard = collector.CollectionGuard()
    gc.disable()
    yield guard
    gc.enable()
    guard.remove()
    gc.callbacks.extend(others)
    assert gc.collect is COLLECT


def jobs_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    return thread


@contextlib.contextmanager
def collecting(start_thread, finalize):
    """Enters once another thread's collection has reached this finalizer."""
    reached = threading.Event()
    weakref.finalize(Cycle(), lambda: (reached.set(), finalize()))
    thread = start_thread(lambda: COLLECT(0))
    assert reached.wait(60)
    yield
    thread.join(60)


def test_collect_waits_for_a_collection_of_the_probes():
    with collecting(HiddenThread, lambda: time.sleep(0.05)):
        dropped = weakref.ref(Cycle())
        assert gc.collect(generation=0) > 0
        assert dropped() is None
        assert gc.collect is COLLECT


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_that_is_forked_meanwhile_can_collect():
    with collecting(HiddenThread, lambda: time.sleep(0.05)):
        child = os.fork()
        if not child:
            Cycle()
            os._exit(COLLECT(0) == 0)
    assert os.waitpid(child, 0)[1] == 0


def test_a_finalizer_that_needs_the_caller_delays_it_only_once(monkeypatch):
    monkeypatch.setattr(collector, "_MAX_SLEEPS", 5)
    returned = threading.Event()
    with collecting(HiddenThread, lambda: returned.wait(60)):
        assert gc.collect is not COLLECT
        assert gc.collect() == 0
        assert gc.collect is COLLECT
        returned.set()


def test_a_finalizer_that_collects_does_not_wait_for_itself():
    seen = []
    with collecting(HiddenThread, lambda: seen.extend([gc.collect(), gc.collect is COLLECT])):
        pass
    assert seen == [0, False]


def test_a_collection_of_the_jobs_replaces_nothing():
    seen = []
    with collecting(jobs_thread, lambda: seen.append(gc.collect)):
        pass
    assert seen == [COLLECT]


def test_a_replacement_of_the_jobs_stays(monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(gc, "collect", int)
        with collecting(HiddenThread, tuple):
            pass
        assert gc.collect is int


def test_removal_during_a_collection_restores_the_function_as_a_forked_child_needs(guard):
    removed = threading.Event()
    with collecting(HiddenThread, lambda: removed.wait(60)):
        guard.remove()
        assert gc.collect is COLLECT
        removed.set()
