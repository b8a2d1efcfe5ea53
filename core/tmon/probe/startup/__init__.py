"""The ways into a job: injection, `tmon run` and `tmon.enable()`."""
