"""Describes this process to viewers: its rank, host and command, and whether it only helps the job."""

from __future__ import annotations

import os
import sys
import time
import zlib
from pathlib import Path

from ...common.masking import masked_command
from ...events import Hello
from ...feed.channel import feed_path
from ...feed.process_identity import own_identity
from ...feed.request import ENVIRONMENT_VARIABLE

_MAX_COMMAND_LENGTH = 1000
# On one host, these are the same for the ranks of one launch, and mostly differ between two.
_LAUNCH_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)


def hello() -> Hello:
    import torch

    from ..job import ranks

    rank, world = ranks.rank_and_world()
    attempt = repr([os.environ.get(name) for name in _LAUNCH_VARIABLES])
    return Hello(
        rank,
        world,
        os.getpid(),
        os.uname().nodename,
        masked_command(sys.orig_argv)[:_MAX_COMMAND_LENGTH],
        str(torch.__version__),
        time.time(),
        process=own_identity(),
        attempt=f"{zlib.crc32(attempt.encode()):08x}",
        sends_facts=True,
    )


def is_a_helper() -> bool:
    """Whether a process that has not trained only helps the job, so that its failure need not be the job's.

    That is one that a process with a probe has started other than as a rank, or a `python -c` in the job's script.
    """
    from ..job import ranks

    if ranks.is_distributed():
        return False
    try:
        inherited = b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes()
        if feed_path(os.getppid()) is None:
            return sys.argv[:1] == ["-c"] and f"\0{ENVIRONMENT_VARIABLE}=".encode() in inherited
    except OSError:
        return False
    return "RANK" not in os.environ or b"\0RANK=" in inherited
