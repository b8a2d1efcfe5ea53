"""Tells from a stack's files and functions whose code it is in, and what it is doing."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from ..common.wording import duration
from ..events import Stack, StackFrame, ThreadStack

Frames = Sequence[StackFrame]  # Innermost first.

# Frames are told apart by their paths alone, since the job may run in another environment than ours.
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3[.\d]*t?/(?!(site|dist)-packages/)|^<frozen ")
# Code that is never the user's: torch, the probe, generated code and console scripts.
_MACHINERY = re.compile(
    r"/torch/(nn|optim|autograd|distributed|multiprocessing|utils|cuda|amp|serialization|_\w+)[/.]"
    r"|/tmon/probe/|torchinductor_|^<eval_with_key|/bin/[^/.]+$"
)
_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3[.\d]*t?)/")
_WRAPPER_NAMES = re.compile(r"_call_impl|_wrapped_call_impl|inner|wrapper|wrapped_f(n|unc)|decorate_context")
WIDEST_NAME = 32
_DETAILED_FRAMES = 20

_COLLECTIVE = re.compile(
    r"/torch/(distributed/(?!elastic|launch|checkpoint|run\.)|nn/parallel/distributed\.py|autograd/graph\.py)|/deepspeed/comm/"
)
_BLOCKING = re.compile(r"/(threading|queue|selectors|multiprocessing/\w+)\.py$")
_WAITS_FOR_CHILDREN = re.compile(
    r"/(utils/data/dataloader|subprocess|multiprocessing/pool|concurrent/futures/\w+)\.py$"
)
_COMPUTING = re.compile(r"/torch/(autograd|optim|nn|distributed)/")
_PROMPT = re.compile(r"/(ipykernel|IPython|_pyrepl|marimo)/|/python3[.\d]*t?/code\.py$")
_CELL = re.compile(r"/ipykernel_\d+/|^<ipython-input-")
_RUNS_A_CELL = {"run_code", "runcode", "execute_cell", "execute_cell_async", "safe_execfile"}

_THREAD_STARTS = re.compile(r"/threading\.py$|/tmon/probe/(service|startup)/")
_COMPILING = re.compile(
    r"/torch/(_dynamo/(convert_frame|backends/common)|_inductor/(compile_fx|async_compile))\.py$"
    r"|/torch/utils/cpp_extension\.py$"
    r"|/triton/(compiler/|runtime/autotuner)|/deepspeed/ops/op_builder/"
)
_SAVING_FILES = re.compile(
    r"/torch/(serialization\.py$|distributed/checkpoint/)|/(safetensors|huggingface_hub)/"
)
_SAVE_NAMES = re.compile(
    r"(^|_)(sav(e|es|ing)|checkpoint(s|ing)?|ckpt|snapshot|upload|export)(_|$)", re.IGNORECASE
)
_LOAD_NAMES = re.compile(r"(^|_)(down)?load(_|$)")
_VALIDATION_NAMES = re.compile(r"(^|_)(val|valid\w*|eval|evaluat\w+|metrics?)(_|$)", re.IGNORECASE)
# Functions with these names hold the whole loop, only decide whether to save, only log,
# or recompute activations.
_NAMES_OF_NO_CHORE = re.compile(
    r"^_?(maybe_|train|fit|finetune|main|(log|report|print|send)_metrics?)|forward|backward|gradient|activation"
)


class Chore(NamedTuple):
    """Healthy work that may keep a thread on one line for long."""

    name: str
    patience: int  # It counts as stalled only after this many times the usual wait.


COMPILATION = Chore("compiling", 60)
SAVING = Chore("saving", 20)
VALIDATION = Chore("validating", 10)
HELPED = Chore("waiting for processes that are busy", 10)
COMPUTING = Chore("computing", 10)


def without_our_wrappers(frames: Iterable[StackFrame]) -> tuple[StackFrame, ...]:
    """Leaves out our wrappers, so that a job has the same stack whether it is watched or not.

    The probe's own work is not hidden.
    """
    return tuple(frame for frame in frames if "/tmon/probe/hooks/patches.py" not in frame.file)


def users_frame(frames: Frames) -> StackFrame | None:
    """The innermost frame in the user's own code, or else in any package but torch."""
    return next(filter(is_users, frames), None) or next(filter(_is_outside_torch, frames), None)


def is_users(frame: StackFrame) -> bool:
    """Whether a frame is of the user's own code. Cython names a library's files without their installed path."""
    return (
        _is_outside_torch(frame)
        and not _INSTALLED.match(frame.file)
        and not frame.file.endswith((".pyx", ".pxi"))
    )


def _is_outside_torch(frame: StackFrame) -> bool:
    """Returns whether a frame is in neither torch, the standard library nor the probe."""
    return not _STANDARD_LIBRARY.search(frame.file) and not _MACHINERY.search(frame.file)


def library_calls(frames: Frames) -> list[StackFrame]:
    """Returns the calls that the user's line has led to in libraries other than torch, outermost first."""
    return list(filter(_is_outside_torch, reversed(_calls_from_users_line(frames))))


def _calls_from_users_line(frames: Frames) -> list[StackFrame]:
    own = users_frame(frames)
    inner = frames[: frames.index(own)] if own else ()
    return [frame for frame in inner if not _is_plumbing(frame)]


def place(frame: StackFrame) -> str:
    """`file:line`, without the folder that a library is installed in."""
    return f"{_INSTALLED.sub('', frame.file)}:{frame.line}"


def at(frame: StackFrame | None) -> str:
    """` at train.py:88 (fit)`, to follow a verb. Empty for no frame."""
    return f" at {place(frame)} ({frame.function})" if frame else ""


def whereabouts(frames: Frames) -> str:
    """Words where a thread is, as in `at train.py:88 (fit), inside Queue.get (queue.py:171)`."""
    if not frames:
        return "outside Python"
    own = users_frame(frames) or frames[0]
    inner = telling_call(frames)
    text = f"at {_brief(own)} ({shown_name(own)})"
    return f"{text}, inside {shown_name(inner)} ({_brief(inner)})" if inner else text


def how_long(stack: Stack) -> str:
    """Words how long the job has been still, as in `45 s after step 1,200`.

    With no step seen, the job may have stopped long before tmon came.
    """
    step = stack.pause.step if stack.pause else None
    seconds = duration(stack.still_s)
    return f"at least {seconds}" if step is None else f"{seconds} after step {step:,}"


def stall_of_a_lone_job(stack: Stack) -> str:
    return f"The job has not moved for {how_long(stack)}: it is {whereabouts(stack.frames)}."


def telling_call(frames: Frames) -> StackFrame | None:
    """Returns the innermost call that the user's line has led to, without the insides of a lock or a queue."""
    calls = _calls_from_users_line(frames)
    return next((frame for frame in calls if not _BLOCKING.search(frame.file)), calls[-1] if calls else None)


def without_plumbing(frames: Frames) -> Frames:
    """Leaves out the calls that only pass a call on, of which torch puts three around each module."""
    own = users_frame(frames)
    return [f for depth, f in enumerate(frames) if not depth or f is own or not _is_plumbing(f)]


def _is_plumbing(frame: StackFrame) -> bool:
    passes_on = _WRAPPER_NAMES.fullmatch(short_name(frame)) and _INSTALLED.match(frame.file)
    return bool(passes_on) or "/tmon/probe/" in frame.file


def shown_name(frame: StackFrame) -> str:
    """The function, with its class where that is short."""
    name = frame.function.rpartition("<locals>.")[2]
    return name if len(name) <= WIDEST_NAME else short_name(frame)


def _brief(frame: StackFrame) -> str:
    if _CELL.search(frame.file):
        return f"line {frame.line} of a cell"
    parts = frame.file.split("/")
    name = "/".join(parts[-2:]) if parts[-1] == "__init__.py" else parts[-1]
    return f"{name}:{frame.line}"


def short_name(frame: StackFrame) -> str:
    """The function without its class, which only some Pythons give."""
    return frame.function.rpartition(".")[2]


def frame_lines(frames: Frames) -> Iterator[str]:
    """Yields a line for each of the innermost calls, and one with a mark for the user's own."""
    marked = users_frame(frames)
    for depth, frame in enumerate(frames):
        if depth < _DETAILED_FRAMES or frame is marked:
            yield f"{'>' if frame is marked else ' '} {shown_name(frame)}  {place(frame)}"


def in_a_collective(frames: Frames) -> bool:
    """Whether it may be waiting for other ranks. Backward counts, as it waits for their gradients."""
    innermost = next((frame for frame in frames if "/tmon/probe/" not in frame.file), None)
    return innermost is not None and bool(_COLLECTIVE.search(innermost.file))


def waits_for_children(frames: Frames) -> bool:
    """Returns whether it waits for workers or a subprocess.

    A DataLoader that is fetching a batch by itself does not, unless its dataset does.
    """
    inner = takewhile(lambda frame: not frame.file.endswith("/utils/data/_utils/fetch.py"), frames)
    return any(_WAITS_FOR_CHILDREN.search(frame.file) for frame in inner)


def is_blocked(frames: Frames) -> bool:
    """Whether it waits on one of Python's locks, queues or pipes, and so not for a device or another rank."""
    return bool(frames) and bool(_BLOCKING.search(frames[0].file))


def is_main_thread(frames: Frames) -> bool:
    return bool(frames) and not frames[-1].file.endswith("/threading.py")


def computes(frames: Frames) -> bool:
    return any(_COMPUTING.search(frame.file) for frame in frames)


def training_frames(threads: Sequence[ThreadStack]) -> Frames:
    return next((thread.frames for thread in threads if thread.training), ())


def awaits_its_user(threads: Sequence[ThreadStack]) -> bool:
    """Whether it is a notebook between cells, or an interactive Python between commands."""
    frames = training_frames(threads)
    if any(short_name(frame) in _RUNS_A_CELL for frame in frames):
        return False
    return not frames or any(_PROMPT.search(frame.file) for frame in frames)


def chore(frames: Frames, validating: bool = False) -> Chore | None:
    """Returns the healthy long work that a stack shows, if any.

    `validating` says that the probe has seen a validation begin, and not end.
    """
    if any(_COMPILING.search(frame.file) for frame in frames):
        return COMPILATION
    names = [
        short_name(frame)
        for frame in frames
        if not _MACHINERY.search(frame.file) and not _NAMES_OF_NO_CHORE.search(short_name(frame))
    ]
    if any(_SAVING_FILES.search(frame.file) for frame in frames) or any(map(_SAVE_NAMES.search, names)):
        return SAVING
    # Validation that waits on a lock or for other ranks is as stuck as training that does.
    waits = is_blocked(frames) or in_a_collective(frames)
    return VALIDATION if not waits and (validating or any(map(_VALIDATION_NAMES.search, names))) else None


def is_saving(frames: Frames) -> bool:
    """Returns whether the thread is saving a checkpoint. The innermost call with a telling name decides.

    So a model's pass inside `evaluate_and_save` does not count, and neither does `torch.load`.
    """
    if any(_LOAD_NAMES.search(short_name(frame)) for frame in frames if _SAVING_FILES.search(frame.file)):
        return False
    for frame in frames:
        name = short_name(frame)
        if _SAVING_FILES.search(frame.file):
            return True
        if name == "_call_impl" or _VALIDATION_NAMES.search(name):
            return False
        if _SAVE_NAMES.search(name) and not (
            _NAMES_OF_NO_CHORE.search(name) or _MACHINERY.search(frame.file)
        ):
            return not _LOAD_NAMES.search(name)
    return False


def with_training_marked(threads: Sequence[ThreadStack]) -> tuple[ThreadStack, ...]:
    """Marks the thread that trains, and continues its stack on autograd's thread if it is waiting for that.

    The main thread comes first in `threads`. If no probe has seen which thread trains, that is guessed.
    """
    if threads and not any(thread.training for thread in threads):
        threads = _with_training_guessed(threads)
    frames = training_frames(threads)
    if not frames or not short_name(frames[0]).endswith("run_backward"):
        return tuple(threads)
    candidates = [thread for thread in threads[1:] if not thread.training and _is_started_by_c(thread)]
    worker = max(candidates, key=lambda thread: computes(thread.frames), default=None)
    if worker is None:
        return tuple(threads)
    return tuple(
        dataclasses.replace(thread, frames=worker.frames + thread.frames) if thread.training else thread
        for thread in threads
        if thread is not worker
    )


def _is_started_by_c(thread: ThreadStack) -> bool:
    """Returns whether C code started the thread. On a GPU, backward's hooks and compilations run on such a one."""
    return bool(thread.frames) and not _THREAD_STARTS.search(thread.frames[-1].file)


def _with_training_guessed(threads: Sequence[ThreadStack]) -> tuple[ThreadStack, ...]:
    main = threads[0]
    joins = any(
        f.file.endswith("/threading.py") and short_name(f) in ("join", "_shutdown") for f in main.frames
    )
    others = [thread for thread in threads[1:] if _has_own_code(thread)]
    computing = [thread for thread in others if computes(thread.frames) and not computes(main.frames)]
    # A loader's threads call torch too, so another thread is chosen only if the main one has left it the work.
    idle = joins or (bool(computing) and not waits_for_children(main.frames) and not is_blocked(main.frames))
    chosen = (computing or others)[0] if others and idle else main
    return tuple(dataclasses.replace(thread, training=thread is chosen) for thread in threads)


def _has_own_code(thread: ThreadStack) -> bool:
    frame = users_frame(thread.frames)
    return frame is not None and not _INSTALLED.match(frame.file)
