"""Reads a `torch.save` file without running any of its code.

`weights_only=True` stops at the first thing it does not know, such as a training script's
arguments. Here, everything but tensors and plain containers becomes an `Inert` stand-in.
"""

import collections
import pickle
import types
import zipfile
from pathlib import Path
from typing import Any

import torch

from frcnn.core.errors import FrcnnError, first_line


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


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> torch.Tensor:
    return torch._utils._rebuild_tensor(storage, offset, size, stride)  # type: ignore[no-untyped-call,no-any-return]


class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        # Fresh objects each time, since a pickle can set attributes on whatever it is given.
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *args: _tensor(*args)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (Inert,), {})

    def load(self) -> Any:
        load_storage: Any = self.persistent_load

        def storages_only(key: Any) -> Any:
            # Old files also list each module's source code, which torch would go on to inspect.
            return load_storage(key) if key[0] == "storage" else key[1]

        self.persistent_load = storages_only  # type: ignore[method-assign,assignment]
        return super().load()


def load_inert(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise FrcnnError(
                    f"{path} is TorchScript, which is code. Save its weights with: "
                    f'torch.save(torch.jit.load("{path.name}").state_dict(), "weights.pth")'
                )
    module = types.ModuleType("inert_pickle")
    vars(module).update(Unpickler=_Unpickler, load=lambda file, **kw: _Unpickler(file, **kw).load())
    try:
        return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)
    except Exception as error:  # A damaged pickle can fail in any way.
        raise FrcnnError(
            f"{path} is cut short, damaged or not a PyTorch checkpoint ({first_line(error):.80})."
        ) from error
