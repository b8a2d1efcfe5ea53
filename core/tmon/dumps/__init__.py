"""Reading and comparing dumps of op outputs."""
