"""Limits and watchpoints: summaries in, findings out."""
