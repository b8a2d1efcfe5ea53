"""What a step's `flops` and `mfu` rest on, or why it has none."""

from __future__ import annotations

from .base import RankState
from .declaring import value_class

# What can keep FLOPs from being counted.
COMPILED = "compiled"  # torch.compile has fused the products into one node.
KERNEL = "kernel"  # A node of the graph multiplies matrices in a way that tmon has no formula for.
MODULE = "module"  # A module without gradients multiplies matrices, and is no layer that tmon knows.
SPLIT = "split"  # The model is split among ranks or threads, so that this one sees only a part of a pass.
OLD_TORCH = "old_torch"  # Its graph does not give shapes.
RECOMPUTATION = "recomputation"  # A checkpoint recomputes only some of its ops. `mfu` is still known.


@value_class
class Arithmetic(RankState):
    """The precision and the hardware of a rank's matrix products, as of the latest step that was counted."""

    rank: int
    autocast: str | None = None  # Its dtype, if the forward pass uses it.
    dtype: str | None = None  # That of most FLOPs. It is `tf32` where a GPU may round float32 to that.
    gpu: str | None = None
    peak: float | None = None  # Dense FLOP/s in that dtype, of all the GPUs that this rank's layers are on.
    obstacle: str | None = None  # One of the constants above.
    obstacle_name: str = ""  # The autograd Function, op or module.
