"""The seam between sources and screens: every source yields these, and they fold into one Run.

`run` tells apart the things that are shown side by side: a file, a directory, a job.
"""

from .base import Event, ProbeEvent, RankState
from .files import WATCHED, DiagnosticsRead, Fact, Metric, Progress, Reset, Unreadable
from .findings import SEVERITIES, Check, Finding, Note
from .ops import Compared, Difference, Layout, Op, Trace
from .process import Done, Ended, Fingerprint, Hello, Link, Load
from .profile import MemorySplit, ModuleCost, Profile
from .steps import PHASES, OtherUpdate, Status, Step, Steps
from .tensors import Detail, ModelOutline, Sample, Unread

__all__ = [
    "PHASES",
    "SEVERITIES",
    "WATCHED",
    "Check",
    "Compared",
    "Detail",
    "DiagnosticsRead",
    "Difference",
    "Done",
    "Ended",
    "Event",
    "Fact",
    "Finding",
    "Fingerprint",
    "Hello",
    "Layout",
    "Link",
    "Load",
    "MemorySplit",
    "Metric",
    "ModelOutline",
    "ModuleCost",
    "Note",
    "Op",
    "OtherUpdate",
    "ProbeEvent",
    "Profile",
    "Progress",
    "RankState",
    "Reset",
    "Sample",
    "Status",
    "Step",
    "Steps",
    "Trace",
    "Unread",
    "Unreadable",
]
