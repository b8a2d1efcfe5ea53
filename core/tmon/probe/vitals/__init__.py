"""What is measured on every step: the loss, the rate, the gradient norm, time and memory."""
