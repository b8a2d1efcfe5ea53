"""The tasks that look for silent bugs in the loop, the loss and the data. all_tasks.py lists them."""
