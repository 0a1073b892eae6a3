"""Opens tensors in .npy, .npz, .safetensors and raw files, and reads only what is asked for."""

import contextlib
import functools
import io
import math
import shutil
import tempfile
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from mhc_np.arrays import Array, DType, Shape
from mhc_np.extras import import_extra
from mhc_np.printing import printable

_SAFETENSORS_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "U16": "uint16",
    "I16": "int16",
}
_PICKLED = "holds Python objects, which are never unpickled"
_LONGEST_HEADER = 2**14  # bytes; NumPy refuses over 10,000, but only after it has read them all
_LARGEST_DEFLATE_RATIO = 1032  # deflate cannot shrink anything by more than this factor
_MOST_AXES = 64  # NumPy's limit
_LONGEST_QUOTE = 200  # characters of a library's error, which may quote the file at any length
# What zipfile and NumPy's header parser raise on damaged input.
_DAMAGE_ERRORS = (
    ValueError,
    TypeError,
    IndexError,
    EOFError,
    OSError,
    OverflowError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class FileError(ValueError):
    """A file that is damaged, or is not what it should be. The message names it."""

    def __str__(self) -> str:
        return printable(super().__str__())


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is read on demand: `read(start, stop)` gives those entries in C order.

    bfloat16 comes widened to float32, and a quantised type as the float32 values it stands for.
    """

    origin: str
    shape: Shape
    type_name: str
    read: Callable[[int, int], Array]
    is_quantised: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_all(self) -> Array:
        return self.read(0, self.size).reshape(self.shape)


def open_tensors(path: Path, resources: contextlib.ExitStack) -> dict[str, StoredTensor]:
    """Open one file's tensors, by `printable` name. They can be read until `resources` closes."""
    if not path.is_file():
        raise FileError(f"{path}: no such file")
    if path.suffix == ".npz":
        return _open_npz(path, resources)
    if path.suffix == ".safetensors":
        return _open_safetensors(path, resources)
    if path.suffix == ".npy":
        file = resources.enter_context(path.open("rb"))
        tensor = _open_npy(printable(str(path)), file, path.stat().st_size, resources)
        return {printable(path.stem): tensor}
    raise FileError(
        f"{path}: expected a .safetensors, .npz or .npy file. Pickles (.pt, .bin) are never opened"
    )


def open_raw(
    path: Path, type_name: str, shape: Shape, resources: contextlib.ExitStack
) -> StoredTensor:
    """Open a file that holds only little-endian values in C order, with no header."""
    if not path.is_file():
        raise FileError(f"{path}: no such file")
    stored = np.dtype("V2") if type_name == "bfloat16" else np.dtype(type_name).newbyteorder("<")
    _check_size(str(path), path.stat().st_size, shape, stored)
    file = resources.enter_context(path.open("rb"))
    return StoredTensor(str(path), shape, type_name, _file_reader(str(path), file, 0, stored))


def in_memory(origin: str, array: Array) -> StoredTensor:
    """Wrap an array as a `StoredTensor`."""
    read = _slice_reader(origin, array, array.shape)
    return StoredTensor(origin, array.shape, _type_name(array.dtype), read)


def widen_bfloat16(bits: Array) -> Array:
    """Convert bfloat16 bit patterns to float32, without needing ml_dtypes."""
    return (bits.view("<u2").astype(np.uint32) << 16).view(np.float32)


@contextlib.contextmanager
def reporting_damage(origin: str, *others: type[Exception]) -> Iterator[None]:
    """Turn the errors that damaged input causes, and any `others`, into a `FileError`."""
    caught = _DAMAGE_ERRORS + others
    try:
        yield
    except FileError:
        raise
    except caught as error:
        reason = str(error)[:_LONGEST_QUOTE]
        raise FileError(f"{origin}: truncated or damaged ({reason})") from error


def _open_npz(path: Path, resources: contextlib.ExitStack) -> dict[str, StoredTensor]:
    tensors = {}
    with reporting_damage(str(path)):
        archive = resources.enter_context(zipfile.ZipFile(path))
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            name = printable(member.filename.removesuffix(".npy"))
            # NumPy writes no other kind, and zipfile unpacks the others with no bound on memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise FileError(f"{path}: {name} is not compressed as NumPy does it, by deflate")
            largest_ratio = _LARGEST_DEFLATE_RATIO if member.compress_type else 1
            if member.file_size > path.stat().st_size * largest_ratio:
                raise FileError(f"{path}: {name} claims more data than the file can hold")
            if name in tensors:
                raise FileError(f"{path}: holds two arrays named {name}")
            file = resources.enter_context(archive.open(member))
            tensors[name] = _open_npy(f"{path}: {name}", file, member.file_size, resources)
    return tensors


def _open_npy(
    origin: str, file: IO[bytes], size: int, resources: contextlib.ExitStack
) -> StoredTensor:
    """Open the array in a .npy file of `size` bytes, reading only its header for now."""
    formats = np.lib.format
    with reporting_damage(origin), warnings.catch_warnings(action="ignore"):
        start = io.BytesIO(file.read(_LONGEST_HEADER))
        major, _ = formats.read_magic(start)
        read_header = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
        try:
            shape, fortran_order, dtype = read_header(start)
        except ValueError as error:
            if "not a valid dtype" not in str(error):
                raise
            # NumPy saves some float8 types in a form that it cannot read. Fail only on a read.
            return StoredTensor(origin, (), "an unknown type", failing_reader(origin, str(error)))
    offset = start.tell()
    if dtype.hasobject:
        return StoredTensor(origin, shape, "object", failing_reader(origin, _PICKLED))
    _check_size(origin, size - offset, shape, dtype)
    if not fortran_order or math.prod(shape) == 0:
        return StoredTensor(
            origin, shape, _type_name(dtype), _file_reader(origin, file, offset, dtype)
        )

    mapped: list[Array] = []

    def read_fortran(start: int, stop: int) -> Array:
        """Read through a memory map, after any unzipping, since the entries are scattered."""
        if not mapped:
            with reporting_damage(origin):
                source = file
                if isinstance(file, zipfile.ZipExtFile):
                    source = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                    file.seek(0)
                    shutil.copyfileobj(file, source)
                    source.flush()
                mapped.append(np.memmap(source, dtype, "r", offset, shape, "F"))
        return _slice_reader(origin, mapped[0], shape)(start, stop)

    return StoredTensor(origin, shape, _type_name(dtype), read_fortran)


def _open_safetensors(path: Path, resources: contextlib.ExitStack) -> dict[str, StoredTensor]:
    purpose = "Reading a .safetensors file"
    safetensors = import_extra("safetensors", extra="safetensors", purpose=purpose)
    import_extra("ml_dtypes", extra="safetensors", purpose=purpose)  # it teaches NumPy bfloat16
    tensors = {}
    with reporting_damage(str(path), safetensors.SafetensorError):
        file = resources.enter_context(safetensors.safe_open(path, framework="numpy"))
        for key in file.keys():  # noqa: SIM118  (it is not a mapping)
            name = printable(key)
            part, origin = file.get_slice(key), f"{path}: {name}"
            shape, code = tuple(part.get_shape()), part.get_dtype()
            read = _slice_reader(origin, part, shape)
            if not shape:
                read = functools.partial(_read_scalar, file, key)
            tensors[name] = StoredTensor(origin, shape, _SAFETENSORS_TYPES.get(code, code), read)
    return tensors


def _read_scalar(file: Any, name: str, start: int, stop: int) -> Array:
    return _decode(file.get_tensor(name).reshape(1))


def _check_size(origin: str, size: int, shape: Shape, dtype: DType) -> None:
    """Raise unless `shape` is valid, and an array of it takes exactly `size` bytes."""
    if len(shape) > _MOST_AXES or not all(0 <= length < 2**63 for length in shape):
        raise FileError(f"{origin}: has a shape that no array can have")
    needed = math.prod(shape) * dtype.itemsize
    if size != needed:
        raise FileError(
            f"{origin}: {'truncated' if size < needed else 'the wrong size'}: shape {shape} of "
            f"{_type_name(dtype)} needs {needed} bytes, and there are {size}"
        )


def _type_name(dtype: DType) -> str:
    """The name of a type. Two anonymous bytes count as bfloat16, which NumPy saves that way."""
    return "bfloat16" if dtype.str[1:] == "V2" and dtype.names is None else dtype.name


def _decode(values: Array) -> Array:
    """Convert stored values to native byte order, or from bfloat16 to float32."""
    if _type_name(values.dtype) == "bfloat16":
        return widen_bfloat16(values)
    return values.astype(values.dtype.newbyteorder("="))


def _file_reader(
    origin: str, file: IO[bytes], offset: int, dtype: DType
) -> Callable[[int, int], Array]:
    """The `read` of a tensor that is stored in C order, from byte `offset` of `file`."""

    def read(start: int, stop: int) -> Array:
        with reporting_damage(origin):
            file.seek(offset + start * dtype.itemsize)
            data = file.read((stop - start) * dtype.itemsize)
            return _decode(np.frombuffer(data, dtype, stop - start))

    return read


def _slice_reader(origin: str, array: Any, shape: Shape) -> Callable[[int, int], Array]:
    """The `read` of anything that can be sliced. It loads at most a few times what is asked for."""

    def read(start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, np.float32)
        with reporting_damage(origin):
            pieces = _read_range(array, shape, (), start, stop)
            return np.concatenate([_decode(piece) for piece in pieces])

    return read


def _read_range(
    array: Any, shape: Shape, prefix: tuple[slice, ...], start: int, stop: int
) -> Iterator[Array]:
    """Yield the entries from `start` to `stop` of array[prefix], in C order and in flat pieces."""
    inner = math.prod(shape[len(prefix) + 1 :])
    low, high = start // inner, -(-stop // inner)
    if inner <= stop - start:
        block = np.asarray(array[(*prefix, slice(low, high))] if shape else array)
        yield block.ravel()[start - low * inner : stop - low * inner]
        return
    for i in range(low, high):
        within = max(start - i * inner, 0), min(stop - i * inner, inner)
        yield from _read_range(array, shape, (*prefix, slice(i, i + 1)), *within)


def failing_reader(origin: str, reason: str) -> Callable[[int, int], Array]:
    """The `read` of an unreadable tensor. It raises only when called, so other tensors load."""

    def read(start: int, stop: int) -> Array:
        raise FileError(f"{origin}: {reason}")

    return read
