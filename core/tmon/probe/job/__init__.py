"""What the probe learns of the job: its models, optimizers, epochs, ranks and trainer."""
