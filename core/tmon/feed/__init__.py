"""What carries events out of a job: the shared-memory feed and recordings."""
