"""The task that sends the examples of a step, as the model and its loss get them, for the Batch screen."""
