"""Op tracing, and all that needs it: traces, hunts, dumps and reproductions."""
