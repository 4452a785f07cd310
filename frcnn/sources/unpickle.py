"""Reads a `torch.save` file, or a plain pickle, without running any of its code.

`torch.load` either runs a pickle's code or stops at the first thing it does not know, such as a
training script's arguments. So it is not used at all. Here, everything but tensors and plain
containers becomes an `Inert` stand-in.
"""

import collections
import io
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import read_bytes

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class Inert(dict[Any, Any]):
    """Takes whatever a pickle does to the real object, and only keeps the data."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.update(enumerate(args))

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def extend(self, items: Any) -> None:
        self.setdefault("items", []).extend(items)

    def append(self, item: Any) -> None:
        self.extend([item])

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return Inert(*args)


class _Unpickler(pickle.Unpickler):
    """Leaves the tensors empty. `storages` has their memory by key, for the caller to fill."""

    def __init__(self, file: IO[bytes], file_size: int) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, Tensor] = {}
        self._bytes_left = file_size

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and name.endswith("Storage"):
            return _STORAGE_TYPES.get(name, torch.uint8)
        # Fresh objects each time, since a pickle can set attributes on whatever it is given.
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda data, offset, size, stride, *_: torch.as_strided(
                data, size, stride, offset
            )
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (Inert,), {})

    def persistent_load(self, description: Any) -> Any:
        if description[0] != "storage":  # Old files also list each module's source code.
            return description[1]
        _, dtype, key, _, count, *_ = description
        if key not in self.storages:
            dtype = dtype if isinstance(dtype, torch.dtype) else torch.uint8
            self._bytes_left -= count * dtype.itemsize
            if self._bytes_left < 0:
                raise ValueError("it lists more data than it holds")
            self.storages[key] = torch.empty(count, dtype=dtype)
        return self.storages[key]


def load_inert(path: Path) -> Any:
    try:
        return _load_zip(path) if read_bytes(path, 2) == b"PK" else _load_legacy(path)
    except FrcnnError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        raise FrcnnError(
            f"{path} is cut short, damaged or not a PyTorch checkpoint ({first_line(error):.80})."
        ) from error


def _load_zip(path: Path) -> Any:
    """One folder holds the pickle, and a file for each storage."""
    with zipfile.ZipFile(path) as archive:
        members = {item.filename.partition("/")[2]: item for item in archive.infolist()}
        if "constants.pkl" in members:
            raise FrcnnError(
                f"{path} is TorchScript, which is code. Save its weights with: "
                f'torch.save(torch.jit.load({path.name!r}).state_dict(), "weights.pth")'
            )
        for item in members.values():
            if item.CRC == 0:  # PyTorch can be told to leave the checksums out.
                del item.CRC
        size = sum(item.file_size for item in members.values())
        reader = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])), size)
        content = reader.load()
        for key, storage in reader.storages.items():
            with archive.open(members[f"data/{key}"]) as file:
                _fill(storage, file)
    return content


def _load_legacy(path: Path) -> Any:
    """Before PyTorch 1.6: five pickles, and then each storage after its eight-byte length."""
    with path.open("rb") as file:
        readers = [_Unpickler(file, path.stat().st_size) for _ in range(5)]
        first = readers[0].load()
        if type(first) is dict:  # A plain pickle, as in detectron2's model zoo.
            return first
        if first != _LEGACY_MAGIC:
            raise ValueError("it does not start as one")
        _, _, content, keys = (reader.load() for reader in readers[1:])
        for key in keys:
            file.seek(8, io.SEEK_CUR)
            _fill(readers[3].storages[key], file)
    return content


def _fill(storage: Tensor, file: Any) -> None:
    if storage.nbytes and file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise ValueError("a tensor ends early")


def as_tensor(value: Any) -> Tensor | None:
    """A tensor as it is, or one from the stand-in for a NumPy array of floats. Otherwise None."""
    if not isinstance(value, Inert):
        return value if isinstance(value, Tensor) else None
    try:
        if "state" in value:
            _, shape, kind, is_fortran, data = value["state"]
        else:  # From protocol 5 on.
            data, kind, shape, is_fortran = value[0], value[1], value[2], value[3] == "F"
        data = data[0] if isinstance(data, Inert) else data  # Protocol 2 wraps bytes in a call.
        data = data.encode("latin-1") if isinstance(data, str) else data
        if kind[0] not in ("f2", "f4", "f8"):
            return None
        array = np.frombuffer(data, kind["state"][1] + kind[0])
        return torch.from_numpy(array.reshape(shape, order="F" if is_fortran else "C").astype("f4"))
    except (LookupError, TypeError, ValueError):
        return None
