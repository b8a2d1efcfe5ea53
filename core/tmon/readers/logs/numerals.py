"""Numbers as logs and spreadsheets spell them."""

from __future__ import annotations

import math
import re

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
GROUPED = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?"  # 1,234.5

_MOST_DECIMALS = 10
_PLAIN = re.compile(rf"{NUMBER}|\d+\.", re.IGNORECASE)
_GROUPED = re.compile(GROUPED)
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+(?:e[-+]?\d+)?", re.IGNORECASE)
_WRAPPED = re.compile(r"tensor\(([^,()]+)(?:,[^()]*)?\)")


def parse_number(text: str, comma: str = "thousands") -> float | None:
    """Returns the number, or None.

    `comma` says what the one in 1,234 is: "thousands", "decimal" or "unknown".
    """
    text = text.strip().removesuffix("%").rstrip().replace("−", "-")
    if _PLAIN.fullmatch(text):
        return float(text)
    if wrapped := _WRAPPED.fullmatch(text):
        return parse_number(wrapped[1])
    grouped = _GROUPED.fullmatch(text)
    decimal = _DECIMAL_COMMA.fullmatch(text)
    if grouped and (not decimal or comma == "thousands"):
        return float(text.replace(",", ""))
    if decimal and (not grouped or comma == "decimal"):
        return float(text.replace(".", "").replace(",", "."))
    return None


def are_alike(first: float | None, second: float | None) -> bool:
    """Whether two values are within 1%, or may be one value that is printed with more and with fewer decimals."""
    if first is None or second is None or not math.isfinite(first + second):
        return repr(first) == repr(second)
    decimals = (n for n in range(2, _MOST_DECIMALS) if first == round(first, n) or second == round(second, n))
    return math.isclose(first, second, rel_tol=0.01, abs_tol=0.51 * 10.0 ** -next(decimals, _MOST_DECIMALS))
