"""A small training script that knows nothing of tmon, and a diagnostics file made from it."""
