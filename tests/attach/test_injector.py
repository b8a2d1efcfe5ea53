"""The injector against a Python without torch, whose main thread notices whatever is done to it."""

import contextlib
import errno
import itertools
import json
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import JOBS, wait_for
from tmon.attach import injector, system_calls, tracee, unwinding
from tmon.attach.injection import injector_command

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="tmon injects only on x86-64")

# Other interpreters to try, separated by colons.
PYTHONS = [sys.executable, *filter(None, os.environ.get("TMON_TEST_PYTHONS", "").split(":"))]
SOURCE = "say('ran')"
POKETEXT = 4


class Waiter:
    """A process of waits.py."""

    def __init__(self, process, output):
        self.process, self.pid, self._output = process, process.pid, output
        wait_for(lambda: self.count("ready") or self.count("returned"))

    def words(self):
        return self._output.read_text().split()

    def count(self, word):
        return self.words().count(word)

    def asleep(self, number=system_calls.FUTEX):
        """Waits until it is in its wait, and not in one for the GIL."""
        threads = [path / "syscall" for path in Path(f"/proc/{self.pid}/task").iterdir()]
        wait_for(lambda: any(path.read_text().startswith("0 ") for path in threads))
        wait_for(lambda: system_calls.asleep_in(self.pid) == number)
        return self

    def order(self, wake=False):
        return injector.InjectorOrder(*json.loads(injector_command(self.pid, SOURCE, wake)[-1]))

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0
        assert (self.count("harmed"), self.count("returned") > 0) == (0, True)
        return self


@pytest.fixture(params=PYTHONS, ids=lambda path: "ours" if path == sys.executable else path)
def waiter(request, tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(*arguments):
            output = tmp_path / "output"
            command = [request.param, "-S", JOBS / "waits.py", *arguments]
            with output.open("w") as file:
                process = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file))
            cleanup.callback(process.kill)
            return Waiter(process, output)

        yield start


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("registers") / "registers.so"
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-o", path, JOBS / "registers.c"], check=True)
    return path


def inject(order, dies_at=None):
    """Runs the injector in a fork, which may be killed after so many of its moves. Its errno, or -SIGKILL."""
    if (child := os.fork()) == 0:
        code = 255
        try:
            os.dup2(os.pipe()[0], 0)
            moves = itertools.count(1)

            def mortal(method):
                def call(self, *arguments):
                    result = method(self, *arguments)
                    counts = arguments[:1] != (POKETEXT,) or arguments[1] // 8 % 16 == 0
                    if counts and next(moves) == dies_at:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return result

                return call

            tracee.Tracee._ptrace = mortal(tracee.Tracee._ptrace)
            tracee.Tracee.next_stop = mortal(tracee.Tracee.next_stop)
            injector.carry_out(order)
            code = 0
        except OSError as error:
            code = error.errno
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_at_every_move(order):
    kills = next(count for count in itertools.count(1) if inject(order, count) != -signal.SIGKILL) - 1
    assert kills > 20


def read_the_tables_once(monkeypatch, pid):
    unwinder = unwinding.Unwinder(pid)
    monkeypatch.setattr(unwinding, "Unwinder", lambda _: unwinder)


@pytest.mark.parametrize("case", ["registers", "alternate_stack"])
def test_a_kill_of_the_injector_at_any_move_leaves_every_register_as_it_was(waiter, library, case):
    job = waiter(case, library)
    order = job.order()
    order.functions["Py_IsInitialized"] = int(job.words()[0])
    kill_at_every_move(order)
    assert job.finish().count("ran")


@pytest.mark.parametrize("case", ["nanosleep", "poll", "ppoll", "futex", "sem_timedwait", "signals"])
def test_a_kill_of_the_injector_at_any_move_costs_a_wait_neither_its_timeout_nor_a_signal(waiter, case):
    job = waiter(case)
    order = job.order()
    kill_at_every_move(order)
    # A wait that began anew on each injection would never end.
    waits = job.count("returned")
    wait_for(lambda: [inject(order, dies_at) for dies_at in (None, 16)] and job.count("returned") > waits + 1)
    assert job.finish().count("ran")


def test_c_code_that_waits_on_a_semaphore_is_never_woken(waiter, monkeypatch):
    job = waiter("sem_wait").asleep()
    read_the_tables_once(monkeypatch, job.pid)
    kill_at_every_move(job.order(wake=True))
    assert (job.count("ran"), job.count("returned")) == (0, 0)
    assert job.finish().count("ran")


@pytest.mark.parametrize("case", ["join", "timed_join", "queue_get"])
def test_python_that_waits_on_a_lock_is_woken_to_run_the_call_and_waits_on(waiter, monkeypatch, case):
    job = waiter(case).asleep()
    read_the_tables_once(monkeypatch, job.pid)
    assert inject(job.order()) == 0
    order = job.order(wake=True)
    wait_for(lambda: inject(order) == 0 and job.count("ran"))
    kill_at_every_move(order)
    assert job.count("returned") == 0
    job.finish()


@pytest.mark.parametrize("case", ["epoll_wait", "sigtimedwait", "recv"])
def test_a_call_that_the_kernel_would_not_resume_ends_on_time_and_without_an_error(waiter, case):
    job = waiter(case)
    order = job.order()
    wait_for(lambda: inject(order) == 0 and job.count("returned") > 2)
    assert job.finish().count("ran")


@pytest.mark.parametrize("case", ["epoll_wait", "sigtimedwait", "recv"])
def test_such_a_call_is_made_again_if_it_began_just_as_the_thread_was_stopped(waiter, monkeypatch, case):
    job = waiter(case)
    monkeypatch.setattr(system_calls, "may_stop", lambda _: True)
    order = job.order()
    assert [inject(order) for _ in range(10)] == [0] * 10
    assert job.finish().count("ran")


@pytest.mark.parametrize(("case", "number"), [("endless_epoll_wait", 232), ("long_write", 1)])
def test_a_thread_in_such_a_call_is_not_touched_and_the_injector_leaves_with_its_viewer(waiter, case, number):
    job = waiter(case).asleep(number)
    result = subprocess.run(
        injector_command(job.pid, SOURCE, True), input=b"", capture_output=True, check=False
    )
    assert json.loads(result.stdout)[0] == errno.ECANCELED
    assert job.finish().count("ran") == 0


def test_a_call_that_waits_for_a_lock_of_its_own_thread_is_called_off(waiter, library):
    job = waiter("registers", library)
    order = job.order()
    order.functions["Py_IsInitialized"] = int(job.words()[1])
    wait_for(lambda: Path(f"/proc/{job.pid}/syscall").read_text().startswith("running"))
    assert inject(order) == errno.ETIMEDOUT
    assert job.finish().count("ran") == 0


def test_another_installation_of_tmon_does_not_overwrite_what_is_still_to_run(waiter):
    job = waiter("sem_wait").asleep()
    order = job.order()
    assert (inject(order), inject(order._replace(source="say('too')"))) == (0, 0)
    assert (job.finish().count("ran"), job.count("too")) == (1, 1)
