"""Rules that run in the viewer: those that compare ranks, and watchpoints on stored data."""
