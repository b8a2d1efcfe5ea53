"""A stand-in for a GPU, on which CPU tensors go through the probe's CUDA code. See on_lagging_device.py."""
