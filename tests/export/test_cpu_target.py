import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from frcnn import Detector, FrcnnError
from frcnn.export.onnx_file import export_onnx
from frcnn.export.passes import winograd
from frcnn.export.passes.channels_last import stay_channels_last
from frcnn.export.passes.shapes import measure_shapes
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.backends.cpu.openvino import OpenVinoRunner, import_openvino
from tests.export.test_onnx import IMAGES
from tests.helpers import assert_matches, assert_same, scene
from tests.torch_helpers import one_map_backbone, reference_of, tiny

RNG = np.random.default_rng(0)


def graph(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    for name, shape in weights.items():
        values = RNG.normal(0, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def assert_equivalent(before, model, shapes):
    onnx.checker.check_model(model)
    old, new = cpu_runner(before), cpu_runner(model.SerializeToString())
    for shape in shapes:
        inputs = {"x": RNG.normal(size=shape).astype(np.float32)}
        for expected, found in zip(old(inputs).values(), new(inputs).values(), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def operators(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("plan", [(4, 1), (4, 3), (6, 1), (6, 5)])
def test_winograd_equals_the_convolution(plan):
    model = graph(
        """(float[N,8,H,W] x) => (float[N,5,H,W] y, float[N,8,H,W] b) {
            a = Conv<pads=[1,1,1,1]>(x, w, bias)
            r = Relu(a)
            b = Conv<pads=[1,1,1,1]>(r, w)
            c = Relu(b)
            y = Conv<pads=[1,1,1,1]>(c, v)
        }""",
        w=(8, 8, 3, 3),
        bias=8,
        v=(5, 8, 3, 3),
    )
    before = model.SerializeToString()
    winograd.rewrite(model, dict.fromkeys("aby", plan))
    assert "Conv" not in operators(model)
    assert_equivalent(before, model, [(1, 8, 1, 1), (1, 8, 12, 24), (3, 8, 13, 7), (2, 8, 2, 31)])


def test_winograd_takes_only_plain_convolutions_that_are_large_enough():
    model = graph(
        """(float[N,256,H,W] x) => (float[N,C,P,Q] y) {
            large = Conv<pads=[1,1,1,1]>(x, w)
            dilated = Conv<pads=[2,2,2,2], dilations=[2,2]>(large, w)
            strided = Conv<pads=[1,1,1,1], strides=[16,16]>(dilated, w)
            y = Conv<pads=[1,1,1,1]>(strided, w)
        }""",
        w=(256, 256, 3, 3),
    )
    winograd.use_winograd(
        model, measure_shapes(model, ["Conv"], {"x": np.zeros((1, 256, 48, 48), "f")})
    )
    assert [n.output[0] for n in model.graph.node if n.op_type == "Conv"] == [
        "dilated",
        "strided",
        "y",
    ]


def test_staying_channels_last_changes_no_result_and_cancels_transposes():
    model = graph(
        """(float[N,H,W,8] x) => (float[N,H,W,4] y, float[N,8,H,W] broadcast) {
            fine = Transpose<perm=[0,3,1,2]>(x)
            coarse = MaxPool<kernel_shape=[1,1], strides=[2,2]>(fine)
            used = Transpose<perm=[0,2,3,1]>(coarse)
            size = Shape(fine)
            up = Resize<mode="nearest", coordinate_transformation_mode="asymmetric",
                        nearest_mode="floor">(coarse, , , size)
            sum = Add(fine, up)
            relu = Relu(sum)
            narrow = Conv(relu, w, bias)
            y = Transpose<perm=[0,2,3,1]>(narrow)
            mean = GlobalAveragePool(fine)
            broadcast = Add(fine, mean)
        }""",
        w=(4, 8, 1, 1),
        bias=4,
    )
    before = model.SerializeToString()
    stay_channels_last(model, measure_shapes(model, ["Add"], {"x": np.zeros((1, 6, 6, 8), "f")}))
    assert "Conv" not in operators(model)
    assert operators(model).count("Transpose") == 2
    assert_equivalent(before, model, [(1, 6, 8, 8), (3, 7, 5, 8), (2, 1, 1, 8)])


@pytest.mark.parametrize("device", ["cpu:onnxruntime", "cpu:openvino"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_cpu_export_matches_on_both_engines(export_demo, demo_model, precision, device):
    detector = Detector(export_demo(precision, "cpu"), device, max_batch=3)
    assert_matches(reference_of(demo_model), detector, IMAGES, precision)
    if precision == "fp32":
        for found in detector.predict_batch(IMAGES[:1] * 6):
            assert_same(found, detector.predict(IMAGES[0]), 1e-4)


def test_a_cpu_export_is_for_the_cpu_alone(export_demo):
    assert Detector(export_demo("fp32", "cpu")).backend.name == "openvino-cpu"
    with pytest.raises(FrcnnError, match="--target cpu"):
        Detector(export_demo("fp32", "cpu"), "cuda")


def openvino_layers(path, monkeypatch):
    """The type and precision of each layer that OpenVINO compiles for the usual image size."""
    core, compiled = import_openvino().Core, []
    compile_model = core.compile_model
    monkeypatch.setattr(
        core, "compile_model", lambda *args: compiled.append(compile_model(*args)) or compiled[0]
    )
    Detector(path, "cpu:openvino").predict(IMAGES[0])
    facts = (layer.get_rt_info() for layer in compiled[0].get_runtime_model().get_ops())
    return [(fact["layerType"].astype(str), fact["runtimePrecision"].astype(str)) for fact in facts]


def test_openvino_runs_every_quantised_layer_in_integers(export_demo, monkeypatch):
    layers = openvino_layers(export_demo("int8", "cpu"), monkeypatch)
    integer = [kind for kind, precision in layers if precision in ("u8", "i8")]
    assert (integer.count("Convolution"), integer.count("FullyConnected")) == (21, 2)


def test_openvino_runs_roi_align_as_one_operation(export_demo, monkeypatch):
    kinds = [kind for kind, _ in openvino_layers(export_demo("fp32", "cpu"), monkeypatch)]
    assert kinds.count("EmbeddingBagPacked") == 1


@pytest.mark.parametrize("device", ["cpu:onnxruntime", "cpu:openvino"])
def test_a_traced_model_matches_with_its_convolutions_as_winograd(wide_export, device):
    model, path = wide_export
    assert any(node.name.startswith("winograd") for node in onnx.load(path).graph.node)
    assert_matches(reference_of(model), Detector(path, device), IMAGES[:5])


@pytest.fixture(scope="module")
def wide_export(tmp_path_factory):
    model = tiny(one_map_backbone(width=128), min_size=256, max_size=448)
    export_onnx(model, path := tmp_path_factory.mktemp("wide") / "m.onnx", target="cpu")
    return model, path


def test_openvino_compiles_for_sizes_that_recur_and_not_for_every_size(export_demo, monkeypatch):
    compiled, real = [], OpenVinoRunner._compile

    def noting(self, network):
        compiled.append(network.input("images").partial_shape.is_dynamic)
        return real(self, network)

    monkeypatch.setattr(OpenVinoRunner, "_compile", noting)
    detector, wide = Detector(export_demo("fp32", "cpu"), "cpu:openvino"), scene(0, (360, 640))
    first, *later = (detector.predict(wide) for _ in range(5))
    assert compiled == [True, False]
    assert_same(later[-1], first, 1e-4)
    for width in [*range(64, 256, 32)] * 2:
        detector.predict_batch([scene(0, (448, width))] * 3)
    assert compiled.count(False) == 3
