"""Models that come from a user's function, and class names that come from a file."""

import json
import subprocess

import pytest

from frcnn import FrcnnError
from frcnn.cli.options import class_names
from frcnn.sources.load import load_source
from tests.helpers import FRCNN


def test_a_training_script_loads_as_if_it_were_imported_by_itself(tmp_path):
    (path := tmp_path / "my_script.py").write_text("""
from __future__ import annotations
import argparse, dataclasses, os, pickle, sys, torch
from frcnn.sources.demo import demo

@dataclasses.dataclass
class Config:
    rate: float = 1

argparse.ArgumentParser().parse_args()
assert __name__ == "my_script" and torch.is_grad_enabled()
pickle.dumps(Config())
os.chdir("/")
os.system("echo noise")

def build():
    model = demo()
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    return model

if __name__ == "__main__":
    sys.exit("It trained.")
""")
    command = [
        *FRCNN,
        "benchmark",
        f"{path.name}:build",
        "--json",
        "--seconds",
        "0.1",
        "--plot",
        "c.png",
    ]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path))["runs"] > 0
    assert (tmp_path / "c.png").exists()


@pytest.mark.parametrize(
    "content", [b"a b\nc", b"\xef\xbb\xbfa b\r\nc\r\n", b"\n a b \n\nc\n\n", b"a b\rc"]
)
def test_class_files_as_people_save_them(tmp_path, content):
    (path := tmp_path / "classes.txt").write_bytes(content)
    assert class_names(str(path)) == class_names("a b, c") == ["a b", "c"]


def test_functions_in_files_and_modules_are_sources(tmp_path):
    (tmp_path / "beside_it.py").write_text("from frcnn.sources.demo import demo")
    code = "from beside_it import demo\ndef build(): return demo()\ndef broken(): 1 / 0"
    (path := tmp_path / "model.py").write_text(code)
    for source in (f"{path}:build", "frcnn.sources.demo:demo"):
        assert load_source(source).model.spec.levels == 4
    problems = {"broken": "ZeroDivisionError", "absent": "no function named absent"}
    for function, message in problems.items():
        with pytest.raises(FrcnnError, match=message):
            load_source(f"{path}:{function}")
    with pytest.raises(FrcnnError, match="expected a checkpoint file"):
        load_source("resnet")
