import dataclasses
import json

import pytest

from frcnn.runtime.machine import describe_machine, install_line
from tests.helpers import STORED_ONNX, run


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"gpus": []}, '".[cpu]"'),
        ({"gpus": ["RTX"], "cuda": (13, 0)}, '".[tensorrt]"'),
        ({"gpus": ["RTX"], "cuda": (12, 4)}, "tensorrt-cu12"),
        ({"gpus": ["RTX"], "cuda": (11, 8)}, "Upgrade the NVIDIA driver"),
        ({"l4t": (36, 4)}, 'install --upgrade pip && .venv/bin/pip install ".[jetson]"'),
        ({"l4t": (36, 3)}, "JetPack 6.1"),
    ],
)
def test_the_install_line_fits_the_machine(facts, expected):
    assert expected in install_line(
        dataclasses.replace(describe_machine(), **{"l4t": None} | facts)
    )


def test_info_describes_the_machine_and_a_model():
    assert "Install:" in run("info").stdout
    assert "washer, nut, bolt" in run("info", STORED_ONNX).stdout
    assert json.loads(run("info", STORED_ONNX, "--json").stdout)["spec"]["precision"] == "fp32"
