"""How a process introduces itself."""

from __future__ import annotations

import os
import sys
import time
import zlib

from ...events import Hello
from ...feed.channel import feed_path
from ...feed.process_identity import own_identity
from ...masking import masked_command

_LONGEST_COMMAND = 1000
# On one host, these are the same for the ranks of one launch, and mostly differ between two.
_OF_A_LAUNCH = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)


def hello() -> Hello:
    import torch

    from ..job import ranks

    rank, world = ranks.rank_and_world()
    attempt = repr([os.environ.get(name) for name in _OF_A_LAUNCH])
    return Hello(
        rank,
        world,
        os.getpid(),
        os.uname().nodename,
        masked_command(sys.orig_argv)[:_LONGEST_COMMAND],
        str(torch.__version__),
        time.time(),
        process=own_identity(),
        attempt=f"{zlib.crc32(attempt.encode()):08x}",
    )


def is_a_helper() -> bool:
    """For a process that has not trained: whether it was started by one with a probe, and not as a rank."""
    from ..job import ranks

    parent = os.getppid()
    try:
        if ranks.is_distributed() or feed_path(parent) is None:
            return False
        with open(f"/proc/{parent}/environ", "rb") as file:
            parent_is_a_rank = b"\0RANK=" in b"\0" + file.read()
    except OSError:
        return False
    return "RANK" not in os.environ or parent_is_a_rank
