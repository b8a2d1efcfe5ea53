"""Statistics of tensors, computed on their own device without disturbing the job."""

from .allowlist import readable, readable_gradient, readable_output, readable_weights
from .batch import Batch, all_finite, summarize
from .costs import summary_cost_s
from .errors import Skipped, is_device_fault
from .forks import dropped_when_freed, parked_at_fork
from .gpu import kernels_are_waiting, load_waiting_kernels
from .marker import Marker, marker_for
from .stopwatch import Stopwatch, device_memory
from .transfer import capturing

__all__ = [
    "Batch",
    "Marker",
    "Skipped",
    "Stopwatch",
    "all_finite",
    "capturing",
    "device_memory",
    "dropped_when_freed",
    "is_device_fault",
    "kernels_are_waiting",
    "load_waiting_kernels",
    "marker_for",
    "parked_at_fork",
    "readable",
    "readable_gradient",
    "readable_output",
    "readable_weights",
    "summarize",
    "summary_cost_s",
]
