"""What an export or a run must catch, and refuse."""

import math
import shutil

import numpy as np
import onnx
import pytest
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

from frcnn import Detector, FrcnnError
from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
from frcnn.export import export_onnx
from frcnn.export.graph import Graph
from frcnn.export.stages import Export, check_detections
from frcnn.models.freeze import freeze
from frcnn.runtime.model_files import read_model
from frcnn.sources.source import from_torchvision
from tests.export.test_onnx import IMAGES
from tests.helpers import STORED_ONNX, assert_matches, run, scene
from tests.torch_helpers import one_map_backbone, reference_of, tiny


def test_an_fp16_overflow_is_caught_though_a_cpu_would_hide_it(tmp_path):
    model = tiny().requires_grad_(False)
    model.backbone[0][1].weight *= 4e4
    model.backbone[0][1].bias *= 4e4
    model.backbone[1][0].weight /= 4e4
    shutil.copy(STORED_ONNX, path := tmp_path / "m.onnx")
    with pytest.raises(FrcnnError, match="overflow in fp16"):
        export_onnx(model, path, precision="fp16")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [STORED_ONNX.read_bytes()]


def test_an_overflow_at_run_time_is_an_error(export_demo):
    detector = detector_rounding_as_gpu(read_model(export_demo("fp16")), "cpu")
    run = detector.backend.runner
    detector.backend.runner = lambda inputs: run(inputs | {"images": inputs["images"] * 3e4})
    with pytest.raises(FrcnnError, match="overflowed"):
        detector.predict(IMAGES[0])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("layer", ["rpn.head.cls_logits", "roi_heads.box_head.fc7"])
@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_an_overflow_in_either_stage_alone_is_an_error(export_demo, tmp_path, target, layer, bad):
    model = onnx.load(export_demo("fp32", target))
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == f"{layer}.bias")
    bias.raw_data = np.float32(bad).tobytes() + bias.raw_data[4:]
    onnx.save(model, path := tmp_path / "m.onnx")
    with pytest.raises(FrcnnError, match="overflowed"):
        Detector(path, "cpu:onnxruntime").predict(IMAGES[0])


def test_a_wrong_graph_is_not_written_even_if_it_finds_nothing(tmp_path, monkeypatch):
    def faulty(model, precision):
        frozen = freeze(model, precision)
        frozen.roi_heads.box_predictor.bbox_pred.weight *= 1.01
        return frozen

    monkeypatch.setattr("frcnn.export.stages.freeze", faulty)
    with pytest.raises(FrcnnError, match="box offsets differ"):
        export_onnx(tiny(box_score_thresh=1.0), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


class Swin(nn.Module):
    out_channels = 16

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 16, 32, 32)
        self.block = SwinTransformerBlock(16, 2, [7, 7], [3, 3])

    def forward(self, x):
        return self.block(self.patches(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class OneOddSize(nn.Module):
    out_channels = 16

    def __init__(self):
        super().__init__()
        self.body = one_map_backbone()

    def forward(self, x):
        return self.body(x) * (2 if x.shape[2] == 160 and x.shape[3] == 96 else 1)


def test_a_backbone_that_branches_on_one_size_is_caught(tmp_path):
    with pytest.raises(FrcnnError, match="--image-size"):
        export_onnx(tiny(OneOddSize()), tmp_path / "m.onnx")


def test_swin_asks_for_a_camera_and_then_matches(tmp_path):
    model, path = tiny(Swin(), sizes=((64, 128),), min_size=256, max_size=448), tmp_path / "m.onnx"
    with pytest.raises(FrcnnError, match="--image-size"):
        export_onnx(model, path)
    export_onnx(model, path, image_size=(320, 256))
    assert_matches(reference_of(model), Detector(path, "cpu"), [scene(0, (320, 256))])
    with pytest.raises(FrcnnError, match="448x192"):
        Detector(path, "cpu").predict(scene(0, (448, 192)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--precision", "int8"], "needs --calibration"),
        (["--precision", "fp16", "--target", "cpu"], "gains nothing"),
        (["--classes", "a,b"], "needs 3 class names"),
        (["--check", "nowhere"], "nowhere does not exist"),
        (["--anchor-sizes", "8,16"], "2 groups, and the model has 4"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    assert message in run("export", "demo", "-o", tmp_path / "m.onnx", *options, code=1).stderr


def test_verify_passes_a_match_and_shows_a_mismatch(export_demo, photos, tmp_path):
    assert "(100.0%" in run("verify", "demo", export_demo(), photos).stdout
    assert "fp16 rule" in run("verify", export_demo(), export_demo("fp16"), photos).stdout
    wrong = run(
        "verify", "demo", export_demo(), photos, "--min-size", 200, "--draw", tmp_path, code=1
    )
    assert "missing, the strongest being" in wrong.stdout
    assert len(list(tmp_path.iterdir())) == 5
    (blank := tmp_path / "blank.ppm").write_bytes(b"P6 64 48 255 " + bytes(64 * 48 * 3))
    assert "proves nothing" in run("verify", "demo", export_demo(), blank, code=1).stdout


def test_a_check_on_images_with_nothing_in_them_fails(export_demo, demo_model):
    export = Export(source=from_torchvision(demo_model), check=[np.zeros((48, 64, 3), np.uint8)])
    graph = Graph(onnx.load(export_demo()), read_model(export_demo()).spec)
    with pytest.raises(FrcnnError, match="proves nothing, so nothing was written"):
        check_detections(graph, export)


class SamePadded(nn.Conv2d):
    """Pads as TensorFlow does, as timm's `tf_` models do."""

    def forward(self, x):
        missing = [max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:]]
        left, top = missing[1] // 2, missing[0] // 2
        return super().forward(
            nn.functional.pad(x, (left, missing[1] - left, top, missing[0] - top))
        )


def test_a_backbone_that_pads_by_its_inputs_size_asks_for_a_camera(tmp_path):
    backbone = nn.Sequential(*(SamePadded(n, 8, 3, 2) for n in (3, 8, 8, 8, 8)))
    backbone.out_channels = 8
    with pytest.raises(FrcnnError, match=r"padding depends.*--image-size"):
        export_onnx(tiny(backbone), tmp_path / "m.onnx")
