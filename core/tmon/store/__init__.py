"""The parts of a Run: each folds one kind of event and answers questions about it."""
