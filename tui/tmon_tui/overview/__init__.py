"""The answer to "is my run healthy?". The Overview draws it as a dashboard, and `tmon open` prints it to a pipe."""

from .printed import overview_lines

__all__ = ["overview_lines"]
