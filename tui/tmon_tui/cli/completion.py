"""`tmon completion`."""

from __future__ import annotations

from argparse import Namespace

import shtab

from .parser import build_parser


def main(args: Namespace) -> None:
    print(shtab.complete(build_parser(), args.shell))
