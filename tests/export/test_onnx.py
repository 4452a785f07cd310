import copy
import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchvision.ops import MultiScaleRoIAlign

from frcnn import Detector
from frcnn.core.contract import tensor_types
from frcnn.datasets.scenes import CLASS_NAMES
from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
from frcnn.export import export_onnx
from frcnn.export.checks.raw_outputs import made_up_inputs
from frcnn.export.stages import EXPORT, Export, to_onnx
from frcnn.media.images import load_frame
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.graphs.adapt import adapt_for_cpu, adapt_for_cuda
from frcnn.runtime.graphs.editing import Builder, copy_of, set_nodes
from frcnn.runtime.graphs.halves import widen
from frcnn.runtime.graphs.pooling import find_chains
from frcnn.runtime.model_files import read_model
from frcnn.sources.source import from_torchvision
from tests.helpers import assert_matches, assert_same, scene
from tests.torch_helpers import reference_of, tiny

SIZES = [(480, 640), (333, 500), (1080, 1920), (400, 1600), (640, 480)]
IMAGES = [scene(seed, size) for seed, size in enumerate(SIZES * 2)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_export_matches_at_every_size(export_demo, demo_model, precision):
    detector = detector_rounding_as_gpu(read_model(export_demo(precision)), "cpu")
    assert_matches(reference_of(demo_model), detector, IMAGES, precision)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_graph_meets_its_contract(export_demo, precision):
    file = read_model(export_demo(precision))
    model = onnx.load_from_string(file.data)
    operators = {node.op_type for node in model.graph.node}
    assert {(entry.domain, entry.version) for entry in model.opset_import} == {
        ("", 19 if precision == "int8" else 18)
    }
    assert not operators & {"If", "Loop", "NonZero", "NonMaxSuppression", "BatchNormalization"}
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    assert names == list(tensor_types(file.spec))
    assert b"site-packages" not in file.data
    shapes = tensor_types(file.spec, 3, (256, 288))
    for name, values in cpu_runner(file.data)(made_up_inputs(file.spec, 3, (256, 288))).items():
        assert (values.shape, values.dtype) == shapes[name]
        assert np.isfinite(values).all()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_onnx_runtimes_forms_of_roi_align_give_the_files_own_sums(export_demo, precision):
    file = read_model(export_demo(precision))
    inputs, results = made_up_inputs(file.spec, 2, (256, 288)), []
    for adapt in (lambda model: None, adapt_for_cpu, adapt_for_cuda):
        model = onnx.load_from_string(file.data)
        sums = find_chains(model)[0].sums
        adapt(model)
        widen(model)
        model.graph.output.add(name=sums)
        operators = [node.op_type for node in model.graph.node]
        results.append((operators.count("MatMul"), cpu_runner(model.SerializeToString())(inputs)))
    nms_rounds = 24 + 16
    assert [count - nms_rounds for count, _ in results] == [0, 49, 7]
    for _, outputs in results[1:]:
        np.testing.assert_allclose(outputs[sums], results[0][1][sums], atol=1e-5)


def with_ties_in_reverse(model):
    """Each TopK reads its list backwards, so of equal values it now gives the last first."""
    op = Builder(model.graph, "reversed")
    for node in model.graph.node:
        if node.op_type != "TopK":
            op.nodes.append(node)
            continue
        backwards = op("Slice", node.input[0], [-1], [-(2**62)], [-1], [-1])
        values, places = op.several(2, "TopK", backwards, node.input[1])
        places = op("Sub", op("Sub", op("Shape", backwards, start=-1), 1), places)
        for result, name in zip((values, places), node.output, strict=True):
            op.nodes.append(onnx.helper.make_node("Identity", [result], [name]))
    set_nodes(model.graph, op.nodes)
    return model


def test_saturated_scores_match_whatever_order_topk_gives_ties(tmp_path, demo_model):
    last_layers = (demo_model.rpn.head.cls_logits, demo_model.roi_heads.box_predictor.cls_score)
    for layer in last_layers:
        for parameter in layer.requires_grad_(False).parameters():
            parameter *= 64
    demo_model.rpn._post_nms_top_n["testing"], demo_model.roi_heads.detections_per_img = 12, 6
    export_onnx(demo_model, path := tmp_path / "m.onnx")
    onnx.save(with_ties_in_reverse(onnx.load(path)), other := tmp_path / "reversed.onnx")
    plain, reverse = Detector(path, "cpu"), Detector(other, "cpu")
    assert (plain.predict(IMAGES[0]).scores == 1).all()
    assert assert_matches(reference_of(demo_model), reverse, IMAGES).share == 1
    flat = np.full((240, 320, 3), 90, np.uint8)  # Nearly all of its anchors tie.
    for image in (*IMAGES[:3], flat):
        batch = [plain.backend.prepare(load_frame(image))]
        np.testing.assert_equal(*(x.backend.run(batch, None, None) for x in (plain, reverse)))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_every_node_has_a_cuda_kernel(export_demo, material, precision):
    assert_cuda_kernels(export_demo(precision), material)


def assert_cuda_kernels(path, material):
    kernels = {}
    for line in (material / "ort-cuda-kernels.txt").read_text().splitlines()[1:]:
        ranges = re.findall(r"(\d+)-(\d*):([\w,]*)", line)
        # The list leaves out some ranges before the latest: the first one stands for those.
        usable = [kinds for _, last, kinds in ranges if int(last or 99) >= 18]
        kernels[line.split()[0]] = usable[0].split(",") if usable else []
    # It also gives one operator for each family that shares its kernels.
    kernels |= {"Sub": kernels["Add"], "Mul": kernels["Add"], "Unsqueeze": kernels["Squeeze"]}
    kernels["Abs"] = kernels["Floor"]
    kernels["ReduceMean"], kernels["ConvTranspose"] = kernels["ReduceSum"], kernels["Conv"]
    adapt_for_cuda(model := onnx.load(path))
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {
        v.name: v.type.tensor_type.elem_type
        for v in (*graph.input, *graph.value_info, *graph.output)
    }
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    short = {1: "f32", 10: "f16", 6: "i32", 7: "i64", 9: "b", 3: "i8", 2: "u8"}
    kernels["QuantizeLinear"].append("f16")  # From opset 19, which an int8 file has.
    used = {(n.op_type, short[types[n.input[n.op_type == "Where"]]]) for n in graph.node}
    assert {(op, kind) for op, kind in used if kind not in kernels.get(op, ())} == set()


def test_training_mode_gives_the_same_file_and_the_model_is_unchanged(
    export_demo, demo_model, tmp_path
):
    before, random_state = copy.deepcopy(demo_model.train().state_dict()), torch.get_rng_state()
    export_onnx(demo_model, path := tmp_path / "m.onnx", CLASS_NAMES)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert path.read_bytes() == export_demo().read_bytes()
    assert all(module.training for module in demo_model.modules())
    assert all(parameter.requires_grad for parameter in demo_model.parameters())
    torch.testing.assert_close(demo_model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_an_unusual_model_matches(tmp_path, target):
    """One map with 15 anchors, four channels, odd or adaptive pooling, and a crowd for NMS."""
    model = tiny(
        channels=4,
        classes=15,
        sizes=((8, 16, 32, 48, 64),),
        ratios=(0.1, 1, 10),
        pool=MultiScaleRoIAlign(["0"], (5, 14), 0 if target == "gpu" else 3),
        rpn_pre_nms_top_n_test=1000,
        rpn_post_nms_top_n_test=600,
        box_score_thresh=0.01,
        box_nms_thresh=0.1,
        box_detections_per_img=500,
    )
    export_onnx(model, path := tmp_path / "m.onnx", target=target)
    images = [np.dstack([image, image[::-1, :, 0]]) for image in IMAGES[:5]]
    detector = Detector(path, "cpu", max_batch=2)
    assert_matches(reference_of(model), detector, images)
    outputs = detector.backend.runner(made_up_inputs(detector.spec, 2, (96, 128)))
    is_crowded = (outputs["status"].ravel() & 2).astype(bool)
    assert is_crowded.tolist() == [target == "gpu"] * 2  # A CPU's last NMS has no bound.


def test_a_chain_of_boxes_gets_torchvisions_answer_from_the_graph(tmp_path):
    """Anchors in a row, each overlapping only the next, with scores that fall along it."""
    backbone = nn.Sequential(nn.AvgPool2d(8))
    backbone.out_channels = 3
    settings = {"min_size": 8, "max_size": 800, "size_divisible": 8, "rpn_nms_thresh": 0.4}
    model = tiny(backbone, sizes=((24,),), ratios=(1,), **settings).requires_grad_(False)
    head = model.rpn.head
    for parameter in head.parameters():
        parameter.zero_()
    head.conv[0][0].weight[0, 0, 1, 1] = head.cls_logits.weight[0, 0] = 1
    ramp = np.linspace(255, 140, 100).repeat(8)[None, :, None] * np.ones((8, 1, 3))
    export_onnx(model, path := tmp_path / "m.onnx", image_size=(8, 800))
    detector = Detector(path, "cpu")
    first_run = detector.backend.run(
        [detector._prepare(ramp.astype("uint8"), False, None)[1].data], None, None
    )
    assert first_run["status"].item() & 1
    assert assert_matches(reference_of(model), detector, [ramp.astype("uint8")]).share == 1
    assert [d.dim_value for d in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [
        0,
        3,
        8,
        800,
    ]


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_an_rpn_that_rejects_everything_gives_no_boxes(tmp_path, target):
    model = tiny()
    model.rpn.score_thresh = 1.1
    export_onnx(model, path := tmp_path / "m.onnx", target=target)
    detector = Detector(path, "cpu")
    assert detector.predict(IMAGES[0]).boxes.shape == (0, 4)
    outputs = detector.backend.runner(made_up_inputs(detector.spec, 1, (96, 128)))
    assert all(np.isfinite(values).all() for values in outputs.values())


def test_fp16_survives_a_batch_norm_with_no_eps_and_a_tiny_variance(tmp_path, demo_model):
    conv, norm, _ = demo_model.backbone.body.stem
    with torch.no_grad():
        shrink = (1e-10 / (norm.running_var + norm.eps)).sqrt()
        conv.weight *= shrink[:, None, None, None]
        norm.running_mean *= shrink
        norm.running_var.fill_(1e-10)
    norm.eps = 1e-30  # PyTorch's own batch norm refuses an exact zero.
    export_onnx(demo_model, path := tmp_path / "m.onnx", precision="fp16")
    assert_matches(
        reference_of(demo_model), detector_rounding_as_gpu(read_model(path), "cpu"), IMAGES, "fp16"
    )


def test_fp16_on_a_cpu_is_computed_in_float_unless_it_is_being_measured(export_demo):
    file = read_model(export_demo("fp16"))
    graph, inputs = onnx.load_from_string(file.data), made_up_inputs(file.spec, 1, (256, 288))
    table = find_chains(graph)[0].table
    graph.graph.output.add(name=table)
    shares = []
    for rounded in (False, True):
        values = cpu_runner(adapt_for_cpu(copy_of(graph), round_as_gpu=rounded))(inputs)[table]
        shares.append((values == values.astype(np.float16)).mean())
    assert shares[0] < 0.01
    assert shares[1] == 1
    plain, rounding = Detector(file, "cpu"), detector_rounding_as_gpu(file, "cpu")
    assert (plain.predict(IMAGES[0]).boxes != rounding.predict(IMAGES[0]).boxes).mean() > 0.9
    assert_same(plain.predict(IMAGES[0]), Detector(export_demo(), "cpu").predict(IMAGES[0]), 0.01)


def test_an_untrained_model_whose_logits_vanish_still_exports(tmp_path):
    model = tiny().requires_grad_(False)
    for parameter in model.rpn.head.cls_logits.parameters():
        parameter *= 1e-12
    assert export_onnx(model, tmp_path / "m.onnx").levels == 1


def test_no_stage_changes_the_value_that_it_is_given(demo_model):
    export = Export(source=from_torchvision(demo_model), precision="int8", calibration=IMAGES[:4])
    model = export.source.model
    before = repr(model), model.spec, copy.deepcopy(model.state_dict())
    graph = to_onnx(export)
    assert (repr(model), model.spec) == before[:2]
    torch.testing.assert_close(model.state_dict(), before[2], rtol=0, atol=0)
    for stage in EXPORT:
        given, data = graph, graph.proto.SerializeToString()
        graph = stage(given, export)
        assert given.proto.SerializeToString() == data, stage
