"""Keeps users' text as text on its way to a terminal, which would obey its control characters."""

from typing import Any, TextIO


def printable(text: str) -> str:
    """Escape the control characters in one line of text, line breaks included."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class EscapingStream:
    """A text stream that makes each line `printable` before it writes it to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write("\n".join(map(printable, text.split("\n"))))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
