"""The lines that the Perl scripts print, for people whose own scripts read them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..errors import TmonError
from . import text

_CHUNK_BYTES = 2**18  # Stays in the processor's cache between the read and the searches.

_DIAGNOSTICS = re.compile(rb"module=[^\n]{1,2000} dim=\d+, size=")
# Each starts with a literal, so that the search runs at memory speed over all the other lines.
_BALANCER_CANDIDATE = re.compile(rb"Balancer\[(?<!\.grad, type=Balancer\[).*, (?:abs|positive) ")
_PENALIZER_NAME = b"AbsValuePenalizer["

# The last limit takes the "]," after it along, and is printed with it.
_BALANCER = re.compile(rb"output, type=.*Balancer\[(\S+),(\S+),(\S+),(\S+)")
_PENALIZER = re.compile(rb"output, type=AbsValuePenalizer\[(\S+)\]")
_ABS = re.compile(rb", abs .*\[(.+)\]")
_POSITIVE = re.compile(rb", positive .*\[(.+)\]")
_EXTREMES = re.compile(rb", (?:min|max) .*\[(.+)\]")
_LEADING_NUMBER = re.compile(rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)", re.IGNORECASE)


def violation_lines(paths: Sequence[str]) -> Iterator[bytes]:
    """What show_violations.pl prints, its faults included. Each line has its line end."""
    for path in paths:
        is_empty, is_diagnostics = True, False
        for chunk in _chunks(path):
            is_empty = is_empty and not chunk.strip()
            is_diagnostics = is_diagnostics or bool(_DIAGNOSTICS.search(chunk))
            for start in _candidates(chunk):
                yield from _report(chunk[start : chunk.find(b"\n", start) + 1 or None])
        if is_empty:
            raise text.empty(path)
        if not is_diagnostics:
            raise TmonError(
                f"{text.label(path)} is not an icefall diagnostics file: it has no `module=..., dim=...` line.",
                hint="Make one with `train.py --print-diagnostics True`, or leave out --format classic.",
            )


def kaldi_line(directory: str) -> str:
    """What nnet3_disc_dir_info.pl prints, with the right number where that script is wrong."""
    from . import kaldi  # Late, since violation_lines is timed as a whole command.

    experiment = kaldi.Experiment(directory)
    experiment.refresh()
    if not experiment.discriminative:
        raise TmonError(
            f"{directory} is not a Kaldi discriminative-training directory: it has no epoch0.mdl link "
            "and no log/compute_objf_*.log.",
            hint="Leave out --format classic.",
        )
    facts = experiment.facts()
    parts = [f"num-jobs={facts.get('num-jobs', '??')}"]
    parts += [f"{name}={facts[name]}" for name in ("effective-lrate", "last-layer-factor") if name in facts]
    if "effective-lrate" not in facts:
        parts.append("lrate=??")
    parts.append(f"iters-per-epoch={facts.get('iters-per-epoch', '??')}")
    iterations = experiment.epoch_iterations()
    columns = []
    for metric in ("objf", "counts"):
        for split in ("train", "valid"):
            readings = (experiment.readings(split, i).get(metric) for i in iterations.values())
            values = ",".join(f"{reading.value:.2f}" if reading else "??" for reading in readings)
            columns.append(f"{split}-{metric}=[{values}]")
    parts.append(f"epoch[{','.join(map(str, iterations))}]:{','.join(columns)}")
    return f"{directory}:{';'.join(parts)}"


def _chunks(path: str) -> Iterator[bytes]:
    """Whole lines. Read, not mapped: a mapped file that is then truncated kills its reader."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            chunk = file.read(_CHUNK_BYTES)
            text.refuse_binary(chunk, path)
            while chunk:
                rest = file.readline(text.MAX_LINE_BYTES)
                if len(rest) == text.MAX_LINE_BYTES:
                    raise text.line_too_long(path)
                yield chunk + rest
                chunk = file.read(_CHUNK_BYTES)
    except OSError as error:
        raise text.cannot_read(path, error) from None


def _candidates(chunk: bytes) -> list[int]:
    """Where the lines start that may break a limit."""
    hits = [match.start() for match in _BALANCER_CANDIDATE.finditer(chunk)]
    at = chunk.find(_PENALIZER_NAME) if b"V" in chunk else -1  # One byte is found ten times as fast.
    while at >= 0:
        hits.append(at)
        at = chunk.find(_PENALIZER_NAME, at + 1)
    return sorted({chunk.rfind(b"\n", 0, hit) + 1 for hit in hits})


def _report(line: bytes) -> Iterator[bytes]:
    if b".." in line:
        return
    if limits := _BALANCER.search(line):
        for name, pattern, low, high in (
            (b"abs", _ABS, limits[3], limits[4]),
            (b"positive", _POSITIVE, limits[1], limits[2]),
        ):
            if values := _values(pattern, line):
                if count := sum(map(_number(low).__gt__, values)):
                    yield b"%d/%d below min_%s=%s: %s" % (count, len(values), name, low, line)
                if count := sum(map(_number(high).__lt__, values)):
                    yield b"%d/%d above max_%s=%s: %s" % (count, len(values), name, high, line)
    if _PENALIZER_NAME in line and (limits := _PENALIZER.search(line)):
        values = _values(_EXTREMES, line)
        if count := sum(abs(value) > _number(limits[1]) for value in values):
            yield b"%d/%d outside limit=%s: %s" % (count, len(values), limits[1], line)


def _values(pattern: re.Pattern[bytes], line: bytes) -> list[float]:
    match = pattern.search(line)
    words = match[1].split() if match else []
    try:
        return list(map(float, words))
    except ValueError:
        return list(map(_number, words))


def _number(word: bytes) -> float:
    """As Perl reads one: whatever leads, else 0."""
    match = _LEADING_NUMBER.match(word)
    return float(match[0]) if match else 0.0
