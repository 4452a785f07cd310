"""Real engines, built with no GPU by TensorRT for RTX."""

import dataclasses
import hashlib
import json
import os
import threading
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torchvision

from benchmarks.engines import inspect_plan, rewrite_as_standalone
from frcnn import FrcnnError
from frcnn.core.contract import output_types
from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
from frcnn.export import build_engine, export_onnx
from frcnn.export.engine import _build, profile_shapes
from frcnn.runtime.graphs.editing import keep_outputs
from frcnn.runtime.model_files import read_model
from frcnn.sources.presets import STOCK
from tests.export.test_onnx import assert_cuda_kernels
from tests.helpers import STORED_ONNX, assert_matches, run, scene
from tests.torch_helpers import floats_of, reference_of, stock

tensorrt_rtx = pytest.importorskip("tensorrt_rtx")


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
    wide, tall = (profile["images"] for profile in profile_shapes(free, 2))
    assert wide == [(1, 3, 32, 256), (2, 3, 256, 352), (2, 3, 256, 448)]
    assert tall == [(1, 3, 256, 32), (2, 3, 352, 256), (2, 3, 448, 256)]
    fixed = build_engine(STORED_ONNX, tmp_path / "m.engine", image_size=(1080, 1920), workspace=512)
    assert [p["images"] for p in profile_shapes(fixed.spec, 1)] == [[(1, 3, 256, 448)] * 3]


@pytest.mark.parametrize("sizes", [(800, 1333), (320, 320), (500, 300), (33, 70), (None, 200)])
def test_profiles_hold_every_shape_and_reserve_for_no_other(sizes):
    spec = read_model(STORED_ONNX).spec
    transform = dataclasses.replace(spec.transform, min_size=sizes[0], max_size=sizes[1])
    spec = dataclasses.replace(spec, transform=transform)
    profiles = [np.array(profile["images"])[:, 2:] for profile in profile_shapes(spec, 1)]
    for size in spec.input_sizes():
        assert any((low <= size).all() and (size <= high).all() for low, _, high in profiles)
    for profile in profiles:
        assert (np.diff(profile, axis=0) >= 0).all()
        assert tuple(profile[2]) in spec.input_sizes()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_rtx_20_card_gets_its_own_engine_or_the_true_cause(export_demo, precision):
    file, card = read_model(export_demo(precision)), SimpleNamespace(architecture=75, name="RTX 20")

    def build(card):
        return _build(tensorrt_rtx, card, threading.Event(), file, file.spec, 1, None, False)

    if precision == "fp32":
        with pytest.raises(FrcnnError, match=r"no fp32 matrix products.*--precision fp16"):
            build(card)
    else:
        assert build(card) != build(None)


def test_resnet_50s_engine_stays_lean(tmp_path):
    model = torchvision.models.get_model(
        "fasterrcnn_resnet50_fpn", weights=None, weights_backbone=None
    )
    graph = floats_of(model, precision="fp16")
    keep_outputs(graph.proto, output_types(graph.spec))
    onnx.save(graph.proto, path := tmp_path / "m.onnx")
    camera = inspect_plan(path, (480, 640))  # 800x1088, once resized and padded.
    assert camera.activation_mb <= 120
    assert 40 < camera.other_kernels <= 90
    assert 60 < camera.most_nodes_fused <= 130  # RoIAlign's sums, and not the boxes behind them.
    assert inspect_plan(path).activation_mb <= 150
    rewrite_as_standalone(path)
    assert inspect_plan(path, (480, 640)).activation_mb <= 1.1 * camera.activation_mb + 1


@pytest.mark.slow
def test_masks_add_little_to_it(tmp_path):
    model = torchvision.models.get_model("maskrcnn_resnet50_fpn", weights_backbone=None)
    graph = floats_of(model, precision="fp16")
    keep_outputs(graph.proto, output_types(graph.spec))
    onnx.save(graph.proto, path := tmp_path / "m.onnx")
    assert inspect_plan(path).activation_mb <= 200


def test_an_int8_engine_stays_lean_and_fused(export_demo):
    half, int8 = (inspect_plan(export_demo(x), (480, 640)) for x in ("fp16", "int8"))
    assert int8.convolutions_with_relu == half.convolutions_with_relu > 10
    assert int8.activation_mb <= 30


def test_a_parser_error_names_the_node_and_harms_nothing(tmp_path):
    model = onnx.load(STORED_ONNX)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Unheard"
    onnx.save(model, path := tmp_path / "m.onnx")
    (engine := tmp_path / "m.engine").write_text("earlier")
    with pytest.raises(FrcnnError, match="cannot read its Unheard node"):
        build_engine(path, engine, force=True)
    assert engine.read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


def test_a_cpu_export_is_not_built(export_demo, tmp_path):
    with pytest.raises(FrcnnError, match="--target cpu"):
        build_engine(export_demo("fp32", "cpu"), tmp_path / "m.engine")


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.slow
def test_every_stock_model_exports_matches_and_builds(tmp_path, name, request):
    """The models with heads hold the others' layers, so each backbone is met in both precisions."""
    precision = "fp16" if name.startswith("faster") and "320" not in name else "fp32"
    few = {"box_detections_per_img": 10} if not name.startswith("faster") else {}
    model = stock(name, min_size=160, max_size=267, rpn_post_nms_top_n_test=60, **few)
    export_onnx(model, path := tmp_path / "m.onnx", precision=precision)
    images = [scene(seed, size) for seed, size in enumerate([(240, 320), (300, 200)] * 3)]
    assert_matches(
        reference_of(model), detector_rounding_as_gpu(read_model(path), "cpu"), images, precision
    )
    assert build_engine(path, tmp_path / "m.engine").spec.precision == precision
    if os.environ.get("FRCNN_TEST_DATA"):
        assert_cuda_kernels(path, request.getfixturevalue("material"))
