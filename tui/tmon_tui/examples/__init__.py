"""A small training script that knows nothing of tmon, and a diagnostics file made from it."""

FAULTS = (
    "exp-overflow",
    "zero-length",
    "bad-batch",
    "adam-eps",
    "dead-relu",
    "not-in-optimizer",
    "scale-collapse",
)
