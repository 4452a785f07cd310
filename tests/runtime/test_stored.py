"""Files that release 0.1.0 wrote, and the answers that it got from them. Never remake these."""

import dataclasses
import json
from dataclasses import dataclass

import numpy as np
import pytest

from frcnn import Detections, Detector
from frcnn.core.records import load_record
from frcnn.core.spec import ModelSpec
from frcnn.evaluation.agreement import RULES, compare
from frcnn.runtime.model_files import read_model
from tests.helpers import STORED, STORED_ONNX

ANSWERS = json.loads((STORED / "answers-format-1.json").read_text())


def assert_gives_its_old_answer(detector, name):
    stored = ANSWERS[name]
    arrays = (np.float32(stored["boxes"]), np.float32(stored["scores"]), np.int64(stored["labels"]))
    # Integer kernels differ between processors and versions. Floats may not.
    rule = RULES["int8" if "int8" in name else "fp32"]
    result = compare(
        Detections(*arrays, (240, 320), ()), detector.predict(STORED / "belt.png"), rule
    )
    assert result.pairs == result.counted > 0


@pytest.mark.parametrize("name", [name for name in ANSWERS if name.endswith(".onnx")])
def test_a_stored_export_gives_its_old_answer(name):
    assert_gives_its_old_answer(Detector(STORED / name, "cpu:onnxruntime"), name)
    assert_gives_its_old_answer(Detector(STORED / name, "cpu"), name)


def test_a_field_with_a_default_can_be_added_to_a_format():
    @dataclass(frozen=True, kw_only=True)
    class Later(ModelSpec):
        heads: tuple[str, ...] = ("boxes",)

    model = read_model(STORED_ONNX)
    later = load_record(Later, model.metadata["frcnn.spec"], "It")
    assert dataclasses.asdict(later) == dataclasses.asdict(model.spec) | {"heads": ("boxes",)}
