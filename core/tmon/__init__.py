"""htop for the inside of a PyTorch training run."""

__version__ = "0.1.0"
