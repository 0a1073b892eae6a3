"""Flags that several commands share."""

import argparse
import json
from dataclasses import fields, replace
from typing import Any

from mhc_np.checks import check_choice
from mhc_np.conventions import CONVENTIONS, Convention


def add_convention_flags(parser: argparse.ArgumentParser, default: str) -> None:
    """Add ``--convention`` and ``--set``. `default` is the sentence that ends the former's help."""
    parser.add_argument(
        "--convention", choices=CONVENTIONS, metavar="NAME", help=f"%(choices)s. {default}"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="change a field of the convention, as in iterations=10; may be repeated",
    )


def with_settings(convention: Convention, settings: list[str]) -> Convention:
    """Apply each FIELD=VALUE of ``--set`` to the convention."""
    changes: dict[str, Any] = {}
    for setting in settings:
        name, text = split_pair("--set", setting, "FIELD=VALUE")
        check_choice("--set", name, [field.name for field in fields(Convention)])
        try:
            changes[name] = json.loads(text.lower())
        except ValueError:
            changes[name] = _number_or_word(text)
        if name.endswith("_clamp") and changes[name] in ("none", "None"):
            changes[name] = None
    return replace(convention, **changes)


def split_pair(flag: str, text: str, form: str) -> tuple[str, str]:
    """Split a flag's value at its first "=". `form` shows the expected form in an error."""
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{flag}: expected {form}, got {text!r}")
    return name.strip(), value.strip()


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
