"""Holds stand-ins to the names and signatures of an installed TensorRT."""

import ctypes
import functools
import importlib
import importlib.util
import inspect
import re
import subprocess
import tempfile

import pytest

_PLAIN_TYPES = {
    "int": int,
    "SupportsInt": int,
    "str": str,
    "tuple": tuple,
    "list": list,
    "buffer": bytes,
    "Buffer": bytes,
}
_ENTRY_POINTS = (
    "createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL "
    "createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry "
    "getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"
)


@functools.cache
def installed_library(name):
    """For "tensorrt", its bindings alone will do, or else TensorRT for RTX's like ones."""
    if name == "tensorrt" and importlib.util.find_spec("tensorrt_bindings"):
        if not importlib.util.find_spec("tensorrt_libs"):
            _load_empty_libraries()
        return importlib.import_module("tensorrt_bindings")
    return pytest.importorskip("tensorrt_rtx")


def _load_empty_libraries():
    """The real ones are 2 GB, and the bindings only need their names in order to import."""
    source = "".join(f"long {name}(void) {{ return 0; }}" for name in _ENTRY_POINTS.split())
    with tempfile.TemporaryDirectory() as folder:
        for name in ("libnvinfer.so.10", "libnvonnxparser.so.10", "libnvinfer_plugin.so.10"):
            path = f"{folder}/{name}"
            command = ["cc", "-xc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", path, "-"]
            subprocess.run(command, input=source, text=True, check=True)
            ctypes.CDLL(path)


class Checked:
    """Passes on to `fake` only the attributes and calls that the library's class `real` allows."""

    def __init__(self, real, fake):
        vars(self).update(real=real, fake=fake)

    def __getattr__(self, name):
        member = getattr(self.real, name)
        if isinstance(member, property):
            return getattr(self.fake, name)

        def method(*args, **kwargs):
            check_call(member, self, *args, **kwargs)
            return getattr(self.fake, name)(*args, **kwargs)

        return method

    def __setattr__(self, name, value):
        check_call(getattr(self.real, name).fset, self, value)
        setattr(self.fake, name, value)


def check_call(function, *args, **kwargs):
    """Raise TypeError unless one of the overloads in pybind11's docstring takes these."""
    for parameters in re.findall(r"(?m)^(?:\d+\. )?\w*\((.*)\) -> ", function.__doc__):
        declared = re.findall(r"(\w+): ([\w.:]+)( = )?", re.sub("<.*?>", "", parameters))
        signature = inspect.Signature(
            inspect.Parameter(
                name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=None if has_default else inspect.Parameter.empty,
            )
            for name, _, has_default in declared
        )
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:
            continue
        if all(_is_a(given[name], kind) for name, kind, _ in declared if name in given):
            return
    raise TypeError(f"{args[1:]} and {kwargs} fit no overload of:\n{function.__doc__}")


def _is_a(value, kind):
    kind = re.split("[.:]", kind)[-1]
    if kind in _PLAIN_TYPES:
        return isinstance(value, _PLAIN_TYPES[kind])
    actual = value.real if isinstance(value, Checked) else type(value)
    return kind in [base.__name__ for base in actual.__mro__]
