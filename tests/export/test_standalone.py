import dataclasses
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from frcnn import Detector, FrcnnError
from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
from frcnn.export import build_engine, export_onnx
from frcnn.export.engine import _check
from frcnn.export.graph import Graph
from frcnn.export.passes.resized_size import resized_size
from frcnn.export.passes.standalone import make_standalone
from frcnn.media.images import load_frame
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.backends.cpu.openvino import import_openvino
from frcnn.runtime.graphs.editing import Builder, keep_outputs
from frcnn.runtime.model_files import read_model
from frcnn.runtime.preprocess import preprocess
from tests.export.test_onnx import assert_cuda_kernels
from tests.helpers import STORED_ONNX, assert_matches, assert_same, run, scene
from tests.torch_helpers import reference_of, tiny

SIZES = [(360, 1280), (900, 500), (48, 64), (49, 49), (1500, 2000)]
IMAGES = [scene(seed, size) for seed, size in enumerate(SIZES)]


def stored_with(target="gpu", image_size=None, **changes):
    """The stored demo model, as if it had been exported with another transform."""
    spec = read_model(STORED_ONNX).spec
    transform = dataclasses.replace(spec.transform, **changes)
    spec = dataclasses.replace(spec, transform=transform, target=target, image_size=image_size)
    return Graph(onnx.load(STORED_ONNX), spec)


@pytest.mark.parametrize("library", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("limits", [(800, 1333), (256, 448), (333, 333), (8192, 8192)])
def test_sizes_round_as_in_double_precision(limits, library):
    transform = stored_with(min_size=limits[0], max_size=limits[1]).spec.transform
    size = helper.make_tensor_value_info("size", TensorProto.INT64, [2])
    op = Builder(graph := helper.make_graph([], "sizes", [size], []), "sizes")
    graph.output.add(name=resized_size(op, transform, "size"), type=size.type)
    graph.node.extend(op.nodes)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    if library == "openvino":
        core = import_openvino().Core()
        resize = core.compile_model(core.read_model(model.SerializeToString()), "CPU")
    else:
        resize = cpu_runner(model.SerializeToString())

    rng, short_by_one = np.random.default_rng(0), 0
    longest = 2**24 // limits[1] if library == "openvino" else 65_536
    for side in [*range(1, 500), *rng.integers(500, longest // 4, 500).tolist()]:
        for size in [(side, side), (3 * side, 4 * side), (4 * side, side), (side, side + 7)]:
            (found,) = resize({"size": np.array(size)}).values()
            assert tuple(found) == transform.resized(size), size
        short_by_one += transform.resized((side, side))[0] < limits[0]
    assert short_by_one > 20


@pytest.mark.parametrize("target", ["gpu", "cpu"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"min_size": None, "max_size": 700}, {"fixed_size": (70, 45)}, {"image_size": (99, 501)}],
    ids=["usual", "unresized", "stretched", "camera"],
)
def test_the_network_gets_the_bits_that_our_runtime_gives_it(target, changes):
    graph = make_standalone(stored_with(target, **changes))
    first_layer = next(node for node in graph.proto.graph.node if node.op_type == "Conv")
    graph.proto.graph.output.add(name=first_layer.input[0])
    keep_outputs(graph.proto, first_layer.input[:1])
    front, rng = cpu_runner(graph.proto.SerializeToString()), np.random.default_rng(0)
    for _ in range(20):
        size = graph.spec.image_size or rng.integers(3, 700, 2)
        pixels = rng.integers(256, size=(2, *size, 3), dtype=np.uint8)
        (found,) = front({"image": pixels}).values()
        np.testing.assert_array_equal(
            found[1], preprocess(load_frame(pixels[1]), graph.spec.transform)
        )


@pytest.mark.parametrize(
    ("target", "device"), [("gpu", "cpu"), ("cpu", "cpu:onnxruntime"), ("cpu", "cpu:openvino")]
)
def test_it_gives_torchvisions_detections(export_demo, demo_model, target, device):
    with Detector(export_demo("fp32", target, standalone=True), device, max_batch=2) as detector:
        assert assert_matches(reference_of(demo_model), detector, IMAGES).pairs > 20
        alone = detector.predict(IMAGES[0])
        batched = detector.predict_batch([IMAGES[2], IMAGES[0][::-1], IMAGES[0]])[2]
        assert_same(batched, alone, 1e-4)
        assert_same(detector.predict(IMAGES[0][..., ::-1], bgr=True), alone, 1e-4)
        assert_same(detector.predict(IMAGES[0].astype(np.uint16) * 257), alone, 1e-4)


@pytest.mark.parametrize("kind", [("fp16", "gpu"), ("int8", "gpu"), ("int8", "cpu")], ids="-".join)
def test_every_precision_gives_what_its_network_gives(export_demo, kind, tmp_path):
    plain = read_model(export_demo(*kind))
    graph = make_standalone(Graph(onnx.load_from_string(plain.data), plain.spec))
    onnx.save(graph.proto, path := tmp_path / "m.onnx")
    for open_ in (Detector, detector_rounding_as_gpu):
        assert_matches(open_(plain), open_(read_model(path)), IMAGES[:3], kind[0])
    if kind[1] == "gpu":
        pytest.importorskip("tensorrt_rtx")
        assert build_engine(path, tmp_path / "m.engine", max_batch=2).spec.standalone


def test_it_has_one_input_small_outputs_and_its_names_beside_it(export_demo, material):
    path = export_demo(standalone=True)
    graph = onnx.load(path).graph
    assert [onnx.printer.to_text(helper.make_graph([], "g", graph.input, graph.output))] == [
        "g (uint8[batch,height,width,3] image) => (float[batch,100,4] boxes, "
        "float[batch,100] scores, int32[batch,100] labels, int32[batch,1] count, "
        "int32[batch,1] status) {\n}"
    ]
    assert path.with_suffix(".onnx.names").read_text() == "washer\nnut\nbolt\n"
    assert_cuda_kernels(path, material)


def test_the_commands_take_it(export_demo, photos, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    path = export_demo(standalone=True)
    assert "NMS hit its bounds in 0 of 6" in run("verify", "demo", path, photos).stdout
    assert run("predict", path, photos).stdout.count('"washer"') > 5
    assert "network" in run("benchmark", path, "--seconds", 0.05).stdout
    run("build", path, "-o", engine := tmp_path / "m.engine", "--max-image-side", 2000)
    assert read_model(engine).spec.largest_fed_size() == (2000, 2000)
    assert (tmp_path / "m.engine.names").read_text() == "washer\nnut\nbolt\n"
    assert "Standalone" in run("info", engine).stdout
    refused = run("build", STORED_ONNX, "-o", engine, "--max-image-side", 2000, code=1)
    assert "for a standalone model" in refused.stderr


def test_a_crowd_is_exact_on_a_cpu_and_reported_on_a_gpu_until_the_bounds_are_raised(
    tmp_path, caplog
):
    crowded = {"rpn_pre_nms_top_n_test": 600, "rpn_post_nms_top_n_test": 300}
    model = tiny(
        classes=8, box_nms_thresh=0.05, box_score_thresh=0.0, box_detections_per_img=300, **crowded
    )
    images, path = [scene(seed, (120, 160)) for seed in range(2)], tmp_path / "m.onnx"
    caplog.set_level("INFO", "frcnn")
    export_onnx(model, path, list("abcdefgh"), target="cpu", standalone=True, check=images)
    with pytest.raises(FrcnnError, match="detections match"):
        export_onnx(model, path, standalone=True, check=images)
    assert "NMS hit its bounds in 2 of 2 images. A higher --nms-bounds" in caplog.text
    assert "may be missing" in caplog.text
    export_onnx(model, path, standalone=True, nms_bounds=3, image_size=(120, 160), check=images)
    assert "NMS hit its bounds in 0 of 2" in caplog.text
    assert (tmp_path / "m.onnx.names").read_text().split() == list("12345678")
    with pytest.raises(FrcnnError, match="fixed to 120x160 images"):
        Detector(path).predict(scene(0, (240, 320)))


def test_a_list_of_the_users_is_not_replaced(tmp_path):
    (names := tmp_path / "m.onnx.names").write_text("mine")
    refused = run("export", "demo", "-o", tmp_path / "m.onnx", "--standalone", code=1)
    assert "--force" in refused.stderr
    assert (names.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 1)


def test_on_a_gpu_frames_of_any_layout_reach_the_graph(export_demo, engine_for):
    model = export_demo(standalone=True)
    expected, engine = Detector(model, "cpu").predict(IMAGES[0]), engine_for(model)
    with_alpha = np.dstack([IMAGES[0], IMAGES[0][..., 0]])
    frames = [IMAGES[0], with_alpha, IMAGES[0].astype(np.uint16) * 257]
    with Detector(engine) as detector:
        for found in [
            *detector.predict_batch(frames),
            detector.predict(IMAGES[0][..., ::-1], bgr=True),
        ]:
            assert_same(found, expected, 1e-4)
        with pytest.raises(FrcnnError, match="--max-image-side"):
            detector.predict(np.zeros((100, 4097, 3), np.uint8))

    trt, files = sys.modules["tensorrt"], (read_model(engine), 0, read_model(model), model)
    _check(trt, *files)
    trt.tamper = lambda outputs, _: outputs["boxes"].__imul__(0.9)
    with pytest.raises(FrcnnError, match="on its probe"):
        _check(trt, *files)
