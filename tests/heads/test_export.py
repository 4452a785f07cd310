"""Masks and keypoints, from each kind of source, through each kind of file."""

import dataclasses
import sys

import numpy as np
import onnx
import pytest
import torch
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads
from torchvision.ops import MultiScaleRoIAlign

from frcnn import Detector, FrcnnError
from frcnn.core.contract import graph_inputs, map_types
from frcnn.evaluation.agreement import RULES, compare
from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
from frcnn.export import build_engine
from frcnn.export.checks.raw_outputs import check_raw_outputs
from frcnn.export.graph import Graph
from frcnn.export.passes.standalone import make_standalone
from frcnn.media.images import load_frame
from frcnn.models.freeze import freeze, with_fixed_shapes
from frcnn.runtime.backends.cpu.backend import HostBackend
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.graphs.adapt import adapt_for_cpu
from frcnn.runtime.model_files import read_model
from frcnn.sources.load import load_source
from frcnn.sources.torch_detector import _runner, torch_detector
from frcnn.training.start import start_model
from tests.export.test_onnx import assert_cuda_kernels
from tests.heads.models import both
from tests.helpers import assert_matches, assert_same, run, scene
from tests.torch_helpers import floats_of, ours_of, reference_of

# Cut from larger scenes, so that parts lie across every edge.
IMAGES = [
    scene(seed, (height + 80, width + 80))[40:-40, 40:-40]
    for seed, (height, width) in enumerate([(333, 901), (701, 403), (97, 131), (481, 639)] * 3)
]


@pytest.fixture(scope="module")
def reference():
    return reference_of(both())


@pytest.mark.parametrize(
    ("target", "device"), [("gpu", "cpu"), ("cpu", "cpu:onnxruntime"), ("cpu", "cpu:openvino")]
)
def test_fp32_gives_torchvisions_masks_and_keypoints(export_demo, reference, target, device):
    detector = Detector(export_demo("fp32", target, heads=True), device, max_batch=2)
    agreement = assert_matches(reference, detector, IMAGES)
    assert (agreement.also_compared, agreement.pairs > 70) == ("masks and keypoints", True)
    assert sum((detector.predict(image).boxes == 0).any() for image in IMAGES) > 3
    empty, found = detector.predict_batch([IMAGES[0] * 0, IMAGES[0]])
    assert (np.array(empty.masks).shape, empty.keypoints.shape) == ((0, 333, 901), (0, 3, 3))
    assert compare(reference.predict(IMAGES[0]), found, RULES["fp32"]).pairs == len(found)


@pytest.mark.parametrize("kind", [("fp16", "gpu"), ("int8", "gpu"), ("int8", "cpu")], ids="-".join)
def test_lower_precisions_match_by_their_rules_and_build(export_demo, reference, kind, tmp_path):
    path = export_demo(*kind, heads=True)
    assert_matches(reference, detector_rounding_as_gpu(read_model(path)), IMAGES[:8], kind[0])
    assert_matches(reference, Detector(path), IMAGES[:8], kind[0])
    if kind[1] == "gpu":
        pytest.importorskip("tensorrt_rtx")
        assert build_engine(path, tmp_path / "m.engine", max_batch=2).spec.has_maps


def test_a_wrong_mask_or_keypoint_is_no_match(reference):
    found = reference.predict(IMAGES[0])
    for change in ({"masks": found.masks[::-1]}, {"keypoints": found.keypoints + 1.5}):
        assert compare(found, dataclasses.replace(found, **change), RULES["fp32"]).pairs <= 1


def test_a_standalone_file_has_them(export_demo, reference, tmp_path, material):
    file = read_model(export_demo(heads=True))
    graph = make_standalone(Graph(onnx.load_from_string(file.data), file.spec))
    onnx.save(graph.proto, path := tmp_path / "m.onnx")
    assert assert_matches(reference, Detector(path), IMAGES[:4]).also_compared
    assert_cuda_kernels(path, material)
    pytest.importorskip("tensorrt_rtx")
    build_engine(path, tmp_path / "m.engine", max_batch=2)
    assert "boxes only" in run("deepstream", path, "--image-size", "90x120", "-o", tmp_path).stderr
    assert "ConvTranspose" not in {x.op_type for x in onnx.load(tmp_path / "model.onnx").graph.node}


def test_a_cpu_skips_the_padding_rows_of_a_gpus_file_and_gets_the_same(export_demo):
    file = read_model(path := export_demo(heads=True))
    graph = onnx.load(path)
    watched = next(node for node in graph.graph.node if node.op_type == "ConvTranspose").output[0]
    graph.graph.output.add(name=watched)
    prepared = Detector(path).backend.prepare(load_frame(IMAGES[0]))
    every, real = (
        cpu_runner(data)(graph_inputs(file.spec, [prepared]))
        for data in (graph.SerializeToString(), adapt_for_cpu(graph))
    )
    count = real["count"].item()
    assert (len(every[watched]), len(real[watched])) == (100, count)
    for name in map_types(file.spec):
        np.testing.assert_allclose(every[name], real[name], atol=1e-3)
        assert every[name][0, :count].any(), name
        assert not every[name][0, count:].any(), name


def test_boxes_that_the_host_had_to_choose_get_their_masks(reference):
    ours = with_fixed_shapes(freeze(ours_of(both()), "fp32"))
    ours.rpn.nms.rounds, ours.roi_heads.nms.nms.rounds = 1, 1
    run_network, statuses = _runner(ours), []

    def watched(inputs):
        outputs = run_network(inputs)
        statuses.append(outputs["status"].item())
        return outputs

    detector = Detector.from_backend(HostBackend(ours.spec, "test", watched))
    assert assert_matches(reference, detector, IMAGES[:2]).share == 1
    assert statuses == [3, 2, 0] * 2


def test_a_gpu_sends_down_the_real_rows_and_takes_the_hosts_choice(export_demo, engine_for):
    path = export_demo(heads=True)
    expected, vetoed = Detector(path).predict_batch([IMAGES[0][::-1], IMAGES[0]]), []
    engine, trt = engine_for(path), sys.modules["tensorrt"]
    real_run = trt.run

    def unsettled(inputs):
        vetoed.append(bool(inputs["suppressed_candidates"].any()))
        outputs = real_run(inputs)
        outputs["status"][:] = 0 if vetoed[-1] else 2
        return outputs

    trt.run = unsettled
    with Detector(engine) as detector:
        results = detector.predict_batch([IMAGES[0][::-1], IMAGES[0]])
        detector.predict(IMAGES[2])
    assert (vetoed[0], vetoed[-1]) == (False, True)
    assert vetoed.count(False) >= 2  # The veto is cleared again.
    for wanted, found in zip(expected, results, strict=True):
        assert compare(wanted, found, RULES["fp32"]).pairs == len(wanted) > 0


def test_the_export_checks_a_head_even_if_nothing_is_found():
    model = both()
    model.roi_heads.score_thresh = 1.0
    graph = floats_of(model, target="cpu")
    check_raw_outputs(graph, reference_of(model))
    model.roi_heads.mask_predictor.mask_fcn_logits.bias.data += 0.1
    with pytest.raises(FrcnnError, match="masks differ"):
        check_raw_outputs(graph, reference_of(model))


def test_a_head_may_pool_and_convolve_in_its_own_way():
    model = both()
    heads = model.roi_heads
    heads.mask_roi_pool = MultiScaleRoIAlign(["1", "2"], 10, 3, canonical_scale=100)
    dilated = MaskRCNNHeads(48, [32] * 4, 2)
    dilated.load_state_dict(heads.mask_head.state_dict())
    heads.mask_head = dilated
    ours = ours_of(model)
    assert ours.spec.masks.size == (20, 20)
    assert_matches(reference_of(model), torch_detector(ours, device="cpu"), IMAGES[:3])


def test_a_checkpoint_keeps_its_heads_unless_told(reference, detector, tmp_path, caplog):
    weights = both().state_dict()
    for i in range(4):  # As torchvision named them before 0.13.
        for part in ("weight", "bias"):
            old = weights.pop(f"roi_heads.mask_head.{i}.0.{part}")
            weights[f"roi_heads.mask_head.mask_fcn{i + 1}.{part}"] = old
    torch.save(weights, path := tmp_path / "m.pth")
    settings = vars(ours_of(both()).design.settings) | {"mask_pool_size": None}
    given = {name: value for name, value in settings.items() if value is not None}
    caplog.set_level("INFO", "frcnn")
    whole = load_source(str(path), given).model
    assert "Assumed: --mask-pool-size 14" in caplog.text
    assert assert_matches(reference, torch_detector(whole, device="cpu"), IMAGES[:3]).also_compared

    boxes = torch_detector(load_source(str(path), given, boxes_only=True).model, device="cpu")
    assert_same(found := boxes.predict(IMAGES[0]), detector.predict(IMAGES[0]), 1e-4)
    assert found.masks is found.keypoints is None
    assert not start_model(["a"], init=whole).spec.has_maps
    assert "trains boxes only" in caplog.text


def test_boxes_only_gives_the_file_of_a_model_with_no_heads(export_demo, tmp_path):
    source, path = "tests.heads.models:both", tmp_path / "m.onnx"
    run(
        "export",
        source,
        "-o",
        path,
        "--boxes-only",
        "--target",
        "cpu",
        "--classes",
        "washer,nut,bolt",
    )
    assert path.read_bytes() == export_demo("fp32", "cpu").read_bytes()
