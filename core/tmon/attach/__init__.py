"""Finding jobs and their ranks, loading the probe, and explaining a refusal."""
