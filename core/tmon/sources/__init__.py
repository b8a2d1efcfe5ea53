"""What is polled: a growing file, a directory, a recording, a live job."""
