"""What all rules share. The rules themselves are in a folder for each place where they run."""
