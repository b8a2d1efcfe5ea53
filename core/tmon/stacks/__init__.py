"""What a call stack says of a job. Both the probe and the viewer use it, so it needs only the standard library."""
