"""Reading and comparing dumps of op outputs."""

FORMAT = "tmon-dump"
VERSION = 1
INDEX = "index.jsonl"
