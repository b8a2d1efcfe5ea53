"""Rules that run in the job, so that a job with no viewer is judged too."""
