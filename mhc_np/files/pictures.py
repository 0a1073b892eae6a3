"""Making and saving plots."""

import io
from pathlib import Path
from typing import Any

from mhc_np.extras import import_extra
from mhc_np.files.writing import write_atomically

_FORMATS = ".png", ".svg", ".pdf"


def check_can_draw(path: Path) -> None:
    """Raise if matplotlib is missing or `path` is unsuitable, before any slow work is done."""
    _figures()
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"plot: expected a name ending in {', '.join(_FORMATS)}, got {path}")
    if not path.parent.is_dir():
        raise ValueError(f"plot: expected a folder that exists, got {path.parent}")


def new_figure(width: float, height: float) -> Any:
    return _figures().Figure(figsize=(width, height), layout="constrained")


def save(figure: Any, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, picture.getvalue())


def _figures() -> Any:
    return import_extra("matplotlib.figure", extra="plot", purpose="A plot")
