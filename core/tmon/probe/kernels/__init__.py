"""Statistics of tensors, computed on their own device without disturbing the job."""

from .allowlist import readable
from .batch import Batch, all_finite, summarize
from .errors import Skipped
from .transfer import capturing

__all__ = ["Batch", "Skipped", "all_finite", "capturing", "readable", "summarize"]
