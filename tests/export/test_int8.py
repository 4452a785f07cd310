import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from frcnn import Detector
from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
from frcnn.export.passes import int8
from frcnn.export.passes.calibration import learned_layers
from frcnn.runtime.graphs.adapt import adapt_for_cpu
from frcnn.runtime.graphs.editing import Builder
from frcnn.runtime.graphs.quantize import _round_without_drift, _weights_for_gpu
from frcnn.runtime.model_files import read_model
from tests.export.test_cpu_target import operators
from tests.export.test_onnx import IMAGES
from tests.helpers import assert_matches
from tests.torch_helpers import floats_of, reference_of


def parts(path):
    model = onnx.load(path)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    makers = {name: node for node in model.graph.node for name in node.output}
    return model.graph.node, weights, makers


def int8_weights(nodes, weights):
    """Each layer's whole numbers, and their scale."""
    stored = [n.input for n in nodes if n.op_type == "DequantizeLinear" and n.input[0] in weights]
    return [(weights[a].astype(int), weights[b]) for a, b, *_ in stored if weights[a].ndim > 1]


@pytest.mark.parametrize(("target", "floats"), [("gpu", np.float16), ("cpu", np.float32)])
def test_box_arithmetic_and_the_last_layers_stay_in_float(export_demo, target, floats):
    nodes, weights, makers = parts(export_demo("int8", target))
    quantized = [makers.get(n.input[0]) for n in nodes if n.op_type == "QuantizeLinear"]
    # Besides layers: the image itself, and the pooled features on their way into the box head.
    others = [node.op_type for node in quantized if node and node.op_type not in ("Conv", "Gemm")]
    assert set(others) <= {"Relu", "Add", "Resize", "MaxPool", "Reshape", "Cast"}
    assert (others.count("Reshape"), others.count("Cast")) == (1, target == "gpu")
    in_float = {n.input[1] for n in nodes if n.op_type in ("Conv", "Gemm")} & set(weights)
    assert {name.split(".")[-2] for name in in_float} == {"cls_logits", "bbox_pred", "cls_score"}
    assert {weights[name].dtype.type for name in in_float} == {floats}


def test_a_cpus_weights_have_7_bits_in_each_channel(export_demo):
    for whole, scales in int8_weights(*parts(export_demo("int8", "cpu"))[:2]):
        assert scales.shape == whole.shape[:1]
        assert (np.abs(whole).reshape(len(whole), -1).max(1) == 64).all()


def test_a_gpu_gets_8_bits_and_only_what_layers_and_skip_branches_read(export_demo):
    nodes, weights, makers = parts(export_demo("int8", "gpu"))
    assert {np.abs(whole).max() for whole, _ in int8_weights(nodes, weights)} <= {126, 127}
    rounded = {n.output[0] for n in nodes if n.op_type == "DequantizeLinear"}
    readers = [node for node in nodes if rounded.intersection(node.input)]
    assert {node.op_type for node in readers} == {"Conv", "Gemm", "Add"}
    sums = [sorted(makers[x].op_type for x in n.input) for n in readers if n.op_type == "Add"]
    assert sums == [["Conv", "DequantizeLinear"]] * 5  # Three residual blocks, and two in the FPN.
    zero_points = [weights[node.input[2]] for node in nodes if node.op_type.endswith("izeLinear")]
    assert all(point.dtype == np.int8 and not point.any() for point in zero_points)


@pytest.mark.parametrize(
    ("shape", "outlier", "scales"),
    [((16, 8, 3, 3), 2, ()), ((16, 8, 3, 3), 30, (16,)), ((16, 1, 3, 3), 1, (16,))],
    ids=["alike", "one far larger", "depthwise"],
)
def test_channels_share_a_scale_only_if_they_are_alike(shape, outlier, scales):
    filters = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    filters[0] *= outlier
    filters[1] = 0
    graph = onnx.GraphProto()
    _weights_for_gpu(Builder(graph, "x"), filters, 0)
    whole, _, scale = map(numpy_helper.to_array, graph.initializer)
    assert scale.shape == scales
    assert (scale > 0).all()
    assert (np.abs(whole - filters / scale.reshape(-1, 1, 1, 1)) <= 1.01).all()


@pytest.mark.parametrize("shape", [(8, 64, 3, 3), (8, 300, 1, 1), (8, 1, 5, 5), (8, 500)])
def test_rounding_keeps_each_filters_sum(shape):
    exact = np.random.default_rng(0).normal(0, 20, shape).astype(np.float32)
    errors = _round_without_drift(exact) - exact
    assert np.abs(errors.reshape(8, -1).sum(1)).max() < 0.501
    assert errors.std() < 1.15 * (np.rint(exact) - exact).std()


def test_a_gpus_file_matches_as_it_is_and_in_the_cpus_form(export_demo, demo_model):
    file = read_model(export_demo("int8", "gpu"))
    for detector in (detector_rounding_as_gpu(file, "cpu"), Detector(file, "cpu")):
        assert_matches(reference_of(demo_model), detector, IMAGES, "int8")


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_onnx_runtime_turns_int8_into_integer_kernels(export_demo, target, tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "o.onnx"), 3
    onnxruntime.InferenceSession(adapt_for_cpu(onnx.load(export_demo("int8", target))), options)
    optimised = onnx.load(tmp_path / "o.onnx")
    fused = operators(optimised)
    assert [fused.count(name) for name in ("QLinearConv", "QLinearAdd", "QGemm")] == [21, 5, 2]
    # With 8 bits, sums would saturate on a processor without VNNI.
    signed = (x for x in optimised.graph.initializer if x.data_type == TensorProto.INT8)
    assert max(np.abs(numpy_helper.to_array(x).astype(int)).max() for x in signed) == 64


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_a_sensitive_layer_stays_in_float(demo_model, caplog, target):
    """One channel a thousand times the rest leaves no levels for the others."""
    body = demo_model.requires_grad_(False).backbone.body
    body.stem[1].weight[:] /= 1000
    body.stem[1].bias[:] /= 1000
    body.stem[1].bias[0] = 10
    body.stride4[0].weight *= 1000
    body.stride4[0].weight[:, 0] = 0
    floats = floats_of(demo_model, precision="int8", target=target)
    with caplog.at_level("INFO", "frcnn"):
        result = int8.to_int8(floats, IMAGES[:8]).proto
    assert "proved sensitive" in caplog.text
    assert "not calibrated on" in caplog.text
    assert operators(result).count("QuantizeLinear") > len(learned_layers(floats.proto)) / 3
    adapt_for_cpu(result)
