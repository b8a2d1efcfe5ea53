"""The device's queue, on a virtual clock."""

import gc
import threading
import time
from collections import Counter, deque

LAUNCH_HOST_S = 5e-6  # What the host pays to queue one kernel.
SMALL_KERNEL_S = 3e-6
BYTE_S = 1e-12
QUEUE_DEPTH = 1024  # As in CUDA, the host stalls once it is this many launches ahead.


class Clock:
    """The training thread's CPU time, plus its sleeps and waits, less the time spent simulating.

    Other processes do not slow it, and waiting on it takes no real time.
    """

    def __init__(self):
        self._id = time.pthread_getcpuclockid(threading.get_ident())
        self._offset = time.perf_counter() - time.clock_gettime(self._id)
        self._paused_at = None

    def now(self):
        return (self._paused_at or time.clock_gettime(self._id)) + self._offset

    def advance(self, seconds):
        self._offset += max(seconds, 0)

    def pause(self):
        self._paused_at = time.clock_gettime(self._id)

    def resume(self):
        if self._paused_at is not None:
            self._offset -= time.clock_gettime(self._id) - self._paused_at
        self._paused_at = None


class Device:
    """One stream. Values are computed at once, on the CPU; it is their times that are simulated."""

    cuda_stream = 7

    def __init__(self, op_s):
        self.op_s = op_s  # For each of the job's ops.
        self.clock = Clock()
        self.busy_until = self.clock.now()
        self.awaited = 0.0  # When the event that was last asked about in vain will complete.
        self.fault = None  # The text of the error that every call raises from now on.
        self.memory = {"allocated": 0, "reserved": 0, "peak": 0, "total": 80 << 30}
        self.steps = []
        self.kernels = Counter()  # Triton's launches on this step, by name.
        self._counts = Counter()
        self._queue = deque(maxlen=QUEUE_DEPTH)
        self._step_began = self.busy_until

    def launch(self, seconds, by_probe):
        if len(self._queue) == QUEUE_DEPTH:
            self.clock.advance(self._queue[0] - self.clock.now())
        self.clock.advance(LAUNCH_HOST_S)
        now = self.clock.now()
        self._counts["idle_s"] += max(now - self.busy_until, 0)
        self._counts["probe_launches" if by_probe else "job_launches"] += 1
        self.busy_until = max(now, self.busy_until) + seconds
        self._queue.append(self.busy_until)

    def wait(self, until, by_probe, again=False):
        """`again` goes on with a wait that has been counted."""
        self.check()
        seconds = max(until - self.clock.now(), 0)
        self.clock.advance(seconds)
        if by_probe:
            self._counts["probe_waits"] += not again
            self._counts["probe_waited_s"] += seconds

    def count(self, name):
        self._counts[name] += 1

    def check(self):
        if self.fault:
            raise RuntimeError(self.fault)

    def begin(self):
        """Leaves what came before, such as building the model, out of the first step."""
        gc.freeze()  # A full collection takes two steps' time, in a plain job too, and falls on any step.
        self.clock.advance(self.busy_until - self.clock.now())
        self._step_began = self.busy_until = self.clock.now()
        self._counts = Counter()

    def end_step(self):
        end = max(self.busy_until, self.clock.now())
        names = ("idle_s", "job_launches", "probe_launches", "probe_waits", "probe_waited_s", "kernel_loads")
        self.steps.append({"seconds": end - self._step_began, **{name: self._counts[name] for name in names}})
        self.steps[-1]["kernels"] = self.kernels
        self._step_began, self._counts, self.kernels = end, Counter(), Counter()


class Event:
    """As torch.cuda.Event: it completes when the queue reaches it."""

    def __init__(self, device, enable_timing=False):
        self._device, self._timed, self._at = device, enable_timing, None

    def record(self, stream=None):
        self._device.check()
        self._device.clock.advance(1e-6)
        self._at = max(self._device.busy_until, self._device.clock.now())

    def query(self):
        self._device.check()
        done = self._at is None or self._at <= self._device.clock.now()
        if not done:
            self._device.awaited = self._at
        return done

    def synchronize(self):
        self._device.wait(self._at, by_probe=True)

    def elapsed_time(self, later):
        if not (self._timed and later._timed and self.query() and later.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (later._at - self._at) * 1000
