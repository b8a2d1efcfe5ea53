"""A reader who searches for a class finds one, and is told what it is for."""

import ast
from collections import Counter

from harness import ROOT

CLASSES = [
    node
    for folder in ("core", "tui")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if "examples" not in path.parts
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.ClassDef)
]


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for node in CLASSES)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_class_has_a_docstring():
    assert [node.name for node in CLASSES if not ast.get_docstring(node)] == []
