"""Compares the saved outputs of a pair of ops. The only part of the viewer that imports torch."""

from __future__ import annotations

import math
import pickle
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...common.errors import TmonError
from ...events import Difference
from ..checkpoints.torch_file import check_pickle
from .pairing import Pair

_CHUNK = 1 << 20
_FILE_NAME = re.compile(r"[\d-]+\.pt")


def compare(pair: Pair, folders: tuple[Path, Path], eps: float, rank: int) -> Difference | None:
    """Returns how one op differs between two dumps. It is None for an op with no defined output, as `empty`."""
    step, a, b = pair
    op = a or b
    assert op is not None
    difference = Difference(
        step, op.number, op.op, op.module, "equal", phase=op.phase, source=op.source, rank=rank
    )
    if a is None or b is None:
        return replace(difference, status="only_a" if a else "only_b")
    names = [(x, y) for x, y in zip(a.files, b.files) if x and y]
    if not names and len(a.files) == len(b.files):
        return None
    remark = "" if len(a.files) == len(b.files) else f"{len(a.files)} outputs against {len(b.files)}"
    gaps = []
    count = 0
    for name_a, name_b in names:
        path_a = _path(folders[0], name_a)
        path_b = _path(folders[1], name_b)
        gap, different, why = _compare_files(path_a, path_b, eps)
        if gap is not None:
            gaps.append(gap)
        # The files that are named are those of the first output that differs, or else of the first output.
        is_first_to_differ = (different or why) and not (count or remark)
        if difference.file_a is None or is_first_to_differ:
            difference = replace(difference, file_a=str(path_a), file_b=str(path_b))
        count += different
        remark = remark or why
    status = "differs" if count or remark else "equal"
    return replace(
        difference, status=status, max_diff=max(gaps, default=None), num_different=count, remark=remark
    )


def _path(folder: Path, name: str) -> Path:
    if not _FILE_NAME.fullmatch(name):
        raise TmonError(
            f"The index of {folder} names a file that no dump would: {name!r}.", "Make the dump again."
        )
    return folder / name


def _load(path: Path) -> Tensor:
    try:
        check_pickle(str(path))
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except (
        OSError,
        RuntimeError,
        EOFError,
        ValueError,
        KeyError,
        IndexError,
        pickle.UnpicklingError,
    ) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged, or holds more than a tensor"
        raise TmonError(f"Cannot read {path}: {cause}.", "The dump is incomplete; make it again.") from None
    if not isinstance(tensor, Tensor):
        raise TmonError(f"{path} holds a {type(tensor).__name__}, not a tensor.", "Make the dump again.")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.detach() if tensor.layout == torch.strided else tensor.to_dense()


def _compare_files(path_a: Path, path_b: Path, eps: float) -> tuple[float | None, int, str]:
    """Returns the largest difference, the number of elements that differ, and what else does."""
    a = _load(path_a)
    b = _load(path_b)
    if a.shape != b.shape:
        return None, 0, f"shape {list(a.shape)} against {list(b.shape)}"
    if a.is_complex() or b.is_complex():
        a = torch.view_as_real(a.to(torch.complex128))
        b = torch.view_as_real(b.to(torch.complex128))
    exact = not (a.is_floating_point() or b.is_floating_point())
    largest = 0.0
    count = 0
    for x, y in zip(a.reshape(-1).split(_CHUNK), b.reshape(-1).split(_CHUNK)):
        if exact:
            count += int((x.long() != y.long()).sum())
            continue
        x = x.double()
        y = y.double()
        same = (x == y) | (x.isnan() & y.isnan())
        gaps = (x - y).abs().masked_fill(same, 0).nan_to_num(nan=math.inf, posinf=math.inf)
        within = gaps.isfinite() & (gaps <= eps * torch.maximum(x.abs(), y.abs()).clamp(min=1))
        count += int((~(same | within)).sum())
        largest = max(largest, float(gaps.max())) if len(gaps) else largest
    return None if exact else largest, count, ""
