"""The parts that screens are made of. They draw; they never parse, poll or judge."""
