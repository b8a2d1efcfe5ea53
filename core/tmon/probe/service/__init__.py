"""The probe's own thread: it reads the viewers' requests and publishes events."""
