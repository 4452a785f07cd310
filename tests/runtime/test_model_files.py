import dataclasses
import hashlib
import json

import numpy as np
import onnx
import pytest

from frcnn import Detections, Detector, FrcnnError
from frcnn.core.spec import METADATA_KEY, ModelSpec
from frcnn.evaluation.agreement import RULES, compare
from frcnn.runtime.model_files import read_model
from tests.helpers import STORED, STORED_ONNX, mutations, run


def with_spec(path, change):
    model = onnx.load(STORED_ONNX)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    metadata[METADATA_KEY] = change(json.loads(metadata[METADATA_KEY]))
    onnx.helper.set_model_props(model, {k: json.dumps(v) for k, v in metadata.items() if v})
    onnx.save(model, path)


def test_a_stored_format_1_model_still_gives_torchvisions_detections(detector):
    stored = json.loads((STORED / "belt.json").read_text())
    arrays = (np.float32(stored["boxes"]), np.float32(stored["scores"]), np.int64(stored["labels"]))
    expected = Detections(*arrays, (240, 320), ())
    result = compare(expected, detector.predict(STORED / "belt.png"), RULES["fp32"])
    assert result.pairs == result.counted == len(expected) > 0


@pytest.fixture
def engine(tmp_path):
    path = tmp_path / "m.engine"
    path.write_bytes(b"a plan")
    (tmp_path / "m.engine.json").write_bytes((STORED / "engine-format-1.json").read_bytes())
    return path


def test_a_stored_format_1_engine_description_still_opens(engine):
    info = read_model(engine).info
    assert (info.sha256, info.max_batch) == (hashlib.sha256(b"a plan").hexdigest(), 2)
    assert info.spec == read_model(STORED_ONNX).spec


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Cannot read"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_bytes(STORED_ONNX.read_bytes()[:100_000]), "cut short"),
        (lambda path: path.write_bytes(b"PK\x03\x04 a checkpoint"), "not an ONNX file"),
        (lambda path: with_spec(path, lambda spec: None), "no frcnn model spec"),
        (lambda path: with_spec(path, lambda spec: spec | {"format": 3}), "upgrade frcnn"),
        (lambda path: with_spec(path, lambda spec: spec | {"levels": "x"}), "damaged.*levels"),
    ],
)
def test_a_bad_onnx_file_gets_one_sentence_from_every_command(tmp_path, photos, make, message):
    make(path := tmp_path / "m.onnx")
    with pytest.raises(FrcnnError, match=message):
        Detector(path)
    (kept := tmp_path / "old.engine").write_text("kept")
    for words in (["info", path], ["predict", path, photos], ["build", path, "-o", kept]):
        assert len(run(*words, code=1).stderr.splitlines()) == 1
    assert kept.read_text() == "kept"


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"a pl"), "cut short"),
        (lambda path: path.write_bytes(STORED_ONNX.read_bytes()), "is an ONNX file"),
        (lambda path: path.with_suffix(".engine.json").unlink(), "copy m.engine.json"),
    ],
)
def test_a_bad_engine_names_the_cause_and_the_command_that_rebuilds_it(engine, harm, message):
    harm(engine)
    with pytest.raises(FrcnnError, match=f"{message}.*frcnn build"):
        Detector(engine)


def test_fuzzed_specs_load_or_give_our_error():
    spec = json.loads(read_model(STORED_ONNX).spec.to_json())
    refused = 0
    for changed in mutations(spec, np.random.default_rng(0), 1500):
        try:
            loaded = ModelSpec.from_json(json.dumps(changed), "a test")
            assert loaded.typical_input_size() in loaded.input_sizes()
        except FrcnnError:
            refused += 1
    assert 1000 < refused < 1500


def test_every_image_has_one_of_the_listed_input_sizes():
    rng = np.random.default_rng(0)
    stored = read_model(STORED_ONNX).spec.transform
    for short, long, step in [(800, 1333, 32), (320, 320, 32), (1333, 800, 32), (97, 161, 1)]:
        transform = dataclasses.replace(stored, min_size=short, max_size=long, size_divisible=step)
        sizes = set(transform.input_sizes())
        for size in rng.integers(40, 4000, (2000, 2)).tolist():
            assert transform.input_size(tuple(size)) in sizes
