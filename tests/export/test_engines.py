"""Real engines, built with no GPU by TensorRT for RTX."""

import hashlib
import json
import os

import onnx
import pytest

from frcnn import FrcnnError
from frcnn.evaluation.strict import strict_detector
from frcnn.export import build_engine, export_onnx
from frcnn.export.engine import profile_shapes
from frcnn.models.reference import Reference
from frcnn.models.settings import STOCK
from frcnn.runtime.model_files import read_model
from tests.export.test_onnx import assert_cuda_kernels
from tests.helpers import STORED_ONNX, assert_matches, run, scene
from tests.torch_helpers import stock

pytest.importorskip("tensorrt_rtx")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_engine_is_a_plain_plan_with_its_description_beside_it(export_demo, tmp_path, precision):
    run("build", export_demo(precision), "-o", path := tmp_path / "m.engine", "--max-batch", 4)
    info = json.loads(path.with_suffix(".engine.json").read_text())
    assert path.read_bytes()[1:4] == b"trt"
    assert info["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (info["max_batch"], info["spec"]["precision"]) == (4, precision)
    assert "batches of up to 4" in run("info", path).stdout


def test_the_profile_comes_from_the_models_own_sizes(tmp_path):
    free = read_model(STORED_ONNX).spec
    assert profile_shapes(free, 2)["images"] == [(1, 3, 32, 32), (2, 3, 256, 352), (2, 3, 448, 448)]
    fixed = build_engine(STORED_ONNX, tmp_path / "m.engine", image_size=(1080, 1920), workspace=512)
    assert profile_shapes(fixed.spec, 1)["images"] == [(1, 3, 256, 448)] * 3


def test_a_parser_error_names_the_node_and_harms_nothing(tmp_path):
    model = onnx.load(STORED_ONNX)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Unheard"
    onnx.save(model, path := tmp_path / "m.onnx")
    (engine := tmp_path / "m.engine").write_text("earlier")
    with pytest.raises(FrcnnError, match="cannot read its Unheard node"):
        build_engine(path, engine)
    assert engine.read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


def test_a_cpu_export_is_not_built(export_demo, tmp_path):
    with pytest.raises(FrcnnError, match="--target cpu"):
        build_engine(export_demo("fp32", "cpu"), tmp_path / "m.engine")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", STOCK)
def test_every_stock_model_exports_matches_and_builds(tmp_path, name, precision, request):
    model = stock(name, min_size=160, max_size=267, rpn_post_nms_top_n_test=60)
    export_onnx(model, path := tmp_path / "m.onnx", precision=precision)
    images = [scene(seed, size) for seed, size in enumerate([(240, 320), (300, 200)] * 3)]
    assert_matches(Reference(model), strict_detector(read_model(path), "cpu"), images, precision)
    assert build_engine(path, tmp_path / "m.engine").spec.precision == precision
    if os.environ.get("FRCNN_TEST_DATA"):
        assert_cuda_kernels(path, request.getfixturevalue("material"))
