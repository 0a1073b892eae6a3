"""llama.cpp's GGUF files, through the `gguf` package."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.extras import import_extra
from mhc_np.files.tensors import FileError, StoredTensor, blaming


class Gguf(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, Any]  # without its lists, which hold the vocabulary


def open_gguf(path: Path) -> Gguf:
    """A quantised tensor is read as the float32 values that it stands for."""
    gguf = import_extra("gguf", extra="gguf", purpose="Reading a .gguf file")
    if not path.is_file():
        raise FileError(f"{path}: no such file")

    def stored(tensor: Any) -> StoredTensor:
        origin = f"{path}: {tensor.name}"
        is_plain = tensor.data.dtype != np.uint8  # the package gives other types as bytes

        def read(start: int, stop: int) -> Array:
            with blaming(origin):
                values = (
                    tensor.data if is_plain else gguf.dequantize(tensor.data, tensor.tensor_type)
                )
                return np.array(values).ravel()[start:stop]

        shape = tuple(int(length) for length in reversed(tensor.shape))
        return StoredTensor(origin, shape, tensor.data.dtype.name if is_plain else "float32", read)

    with blaming(str(path), IndexError, KeyError):
        reader = gguf.GGUFReader(path)
        metadata = {
            key: _shortest(field.contents(), field.types == [gguf.GGUFValueType.FLOAT32])
            for key, field in reader.fields.items()
            if len(field.types) == 1
        }
        return Gguf({tensor.name: stored(tensor) for tensor in reader.tensors}, metadata)


def _shortest(value: Any, is_float32: bool) -> Any:
    """An eps of 1e-6 is stored as 9.99999997e-7."""
    return float(str(np.float32(value))) if is_float32 else value
