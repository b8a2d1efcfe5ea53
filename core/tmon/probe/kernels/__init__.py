"""Statistics of tensors, computed on their own device without disturbing the job."""

from .allowlist import readable
from .batch import Batch, Skipped, all_finite, capturing, summarize

__all__ = ["Batch", "Skipped", "all_finite", "capturing", "readable", "summarize"]
