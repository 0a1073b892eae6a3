"""Opens llama.cpp's GGUF files, through the `gguf` package."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.extras import import_extra
from mhc_np.files.tensors import (
    FileError,
    StoredTensor,
    failing_reader,
    reporting_damage,
)
from mhc_np.printing import printable

_UNREADABLE = "has the ggml type {}, which the installed gguf package cannot read"
# gguf's writer leaves the bytes of these types as they are, and its gguf_convert_endian swaps them.
_NO_BYTE_ORDER = (
    "is {} in a big-endian file, which does not say whether such values were swapped too. Use a "
    "little-endian file, or F32 or F16"
)


class Gguf(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, Any]  # without the tokenizer's


def open_gguf(path: Path) -> Gguf:
    """Read a file's metadata, and open its tensors."""
    gguf = import_extra("gguf", extra="gguf", purpose="Reading a .gguf file")
    if not path.is_file():
        raise FileError(f"{path}: no such file")
    tensors = {}

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        """A reader that sets aside tensors of unknown types, where gguf's refuses the file."""

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            known = []
            for field in fields:
                *_, (code,), (offset,) = field.parts
                origin = f"{path}: {field.name}"
                if int(start) + int(offset) > len(self.data):
                    raise FileError(f"{path}: truncated: it ends before {field.name} begins")
                if code in gguf.GGML_QUANT_SIZES:
                    known.append(field)
                    continue
                read = failing_reader(origin, _UNREADABLE.format(code))
                unreadable = StoredTensor(origin, (), str(code), read, is_quantised=True)
                tensors[printable(field.name)] = unreadable
            super()._build_tensors(start, known)

    with reporting_damage(str(path), IndexError, KeyError):
        reader = Reader(path)
        metadata = {
            key: _shortest_decimal(field.contents(), field.types == [gguf.GGUFValueType.FLOAT32])
            for key, field in reader.fields.items()
            if not key.startswith("tokenizer.")
        }
        is_big_endian = reader.endianess == gguf.GGUFEndian.BIG
        for tensor in reader.tensors:
            name = printable(tensor.name)
            tensors[name] = _stored_tensor(f"{path}: {name}", tensor, gguf, is_big_endian)
    return Gguf(tensors, metadata)


def _stored_tensor(origin: str, tensor: Any, gguf: Any, is_big_endian: bool) -> StoredTensor:
    """Wrap a tensor of the `gguf` package, to be dequantised when it is read."""
    ggml_type = tensor.tensor_type
    is_packed = tensor.data.dtype == np.uint8  # gguf gives quantised types and BF16 as raw bytes

    def read(start: int, stop: int) -> Array:
        if is_packed and is_big_endian:
            raise FileError(f"{origin}: {_NO_BYTE_ORDER.format(ggml_type.name)}")
        with reporting_damage(origin), np.errstate(all="ignore"):
            try:
                values = gguf.dequantize(tensor.data, ggml_type) if is_packed else tensor.data
            except NotImplementedError:
                raise FileError(f"{origin}: {_UNREADABLE.format(ggml_type.name)}") from None
            return np.array(values, values.dtype.newbyteorder("=")).ravel()[start:stop]

    shape = tuple(int(length) for length in reversed(tensor.shape))
    if ggml_type.name == "BF16":
        return StoredTensor(origin, shape, "bfloat16", read)
    type_name = ggml_type.name if is_packed else tensor.data.dtype.name
    return StoredTensor(origin, shape, type_name, read, is_quantised=is_packed)


def _shortest_decimal(value: Any, is_float32: bool) -> Any:
    """Read a float32 as its shortest decimal, so that a stored 9.99999997e-7 becomes 1e-6."""
    return float(str(np.float32(value))) if is_float32 else value
