"""Rules that run in the readers of files."""
