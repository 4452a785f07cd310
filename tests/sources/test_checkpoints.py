import argparse
import collections
import logging
import os
import pathlib
import shlex

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file
from torch import nn
from torchvision.models import get_model, mobilenet_v2
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from frcnn import FrcnnError
from frcnn.sources.load import load_source
from frcnn.sources.presets import DEFAULTS, STOCK
from frcnn.sources.torch_detector import torch_detector
from frcnn.sources.unpickle import load_inert
from tests.helpers import STORED, assert_matches, assert_same, run, scene
from tests.torch_helpers import enliven, ours_of, reference_of, stock

SMALL = {"min_size": 96, "max_size": 160, "proposals": 30}
OPTIONS = {"min_size": 96, "max_size": 160, "rpn_post_nms_top_n_test": 30}
IMAGE = scene(0, (120, 160))


class Hyperparameters(dict):
    pass


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def old_names(weights):
    renames = [(f"_blocks.{i}.0.", f"_blocks.{i}.") for i in range(4)]
    if "rpn.head.conv.1.0.weight" in weights:  # The second version came after the renaming.
        return weights
    for new, old in [*renames, ("rpn.head.conv.0.0.", "rpn.head.conv.")]:
        weights = {name.replace(new, old): tensor for name, tensor in weights.items()}
    return weights


COMPANIONS = {
    "args": argparse.Namespace(lr=0.1, data=pathlib.Path("data"), device=torch.device("cpu")),
    "best": np.float64(0.5),
    "history": [np.arange(3), collections.deque([1.0]), {1, 2}],
    "optimizer": {"state": {0: {"momentum_buffer": torch.zeros(3)}}, "param_groups": [{"lr": 1}]},
}
WRITERS = {
    "state dict": lambda w, path: torch.save(w, path),
    "safetensors": lambda w, path: save_file(w, path),
    "torchvision's scripts": lambda w, path: torch.save({"model": w, **COMPANIONS}, path),
    "pipeline": lambda w, path: torch.save({"model_state_dict": w, "data": {"NC": 4}}, path),
    "old names and format": lambda w, path: torch.save(
        {"model": old_names(w), **COMPANIONS}, path, _use_new_zipfile_serialization=False
    ),
    "Lightning": lambda w, path: torch.save(
        {"state_dict": prefixed("model.model.", w), "hyper_parameters": Hyperparameters(a=1)},
        path,
        pickle_protocol=4,
    ),
    "compiled and parallel": lambda w, path: torch.save(prefixed("module._orig_mod.", w), path),
}


def resnet18():
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d
    )
    return enliven(FasterRCNN(backbone, 4, **OPTIONS))


@pytest.fixture(scope="module")
def weights():
    return resnet18().state_dict()


def load(path, **options):
    return load_source(str(path), DEFAULTS | SMALL, **options)


@pytest.mark.parametrize("arch", [*STOCK, "resnet18"])
def test_every_kind_of_checkpoint_matches_torchvision(arch, tmp_path):
    model = stock(arch, **OPTIONS) if arch in STOCK else resnet18()
    reference, path = reference_of(model), tmp_path / "checkpoint"
    expected, settings = reference.predict(IMAGE), ours_of(model).design.settings
    for write in WRITERS.values():
        write(model.state_dict(), path)
        loaded = load_source(str(path), SMALL, arch=arch if arch in STOCK else next(iter(STOCK)))
        assert loaded.model.design.settings == settings
        assert_same(loaded.reference.predict(IMAGE), expected, 1e-3)
    assert_matches(reference, torch_detector(loaded.model, device="cpu"), [IMAGE])


def test_the_tutorials_one_map_mobilenet_is_rebuilt(tmp_path):
    torch.manual_seed(0)
    backbone = mobilenet_v2().features
    backbone.out_channels = 1280
    anchors = AnchorGenerator(((32, 64, 128, 256, 512),), ((0.5, 1, 2),))
    model = enliven(FasterRCNN(backbone, 2, rpn_anchor_generator=anchors, **OPTIONS))
    torch.save(model.state_dict(), path := tmp_path / "m.pth")
    loaded = load_source(str(path), DEFAULTS | SMALL | {"anchor_sizes": ((32, 64, 128, 256, 512),)})
    assert_matches(reference_of(model), loaded.reference, [IMAGE])


@pytest.mark.parametrize("name", ["maskrcnn_resnet50_fpn_v2", "keypointrcnn_resnet50_fpn"])
def test_half_weights_and_heads_are_taken_and_their_stock_model_is_named(tmp_path, name):
    model = get_model(name, weights_backbone=None, num_classes=3).half()
    torch.save(model.state_dict(), path := tmp_path / "m.pth")
    with pytest.raises(FrcnnError, match=f"--arch {name}"):
        load_source(str(path))
    loaded = load_source(str(path), SMALL, arch=name).model.state_dict()
    for key, tensor in model.named_parameters():
        assert torch.equal(loaded[key], tensor.float())


def test_of_two_sets_of_weights_it_says_which_it_took(tmp_path, weights, caplog):
    ema = {name: tensor * 0 for name, tensor in weights.items()}
    torch.save(
        {"model_ema": prefixed("module.", ema), "model": weights}, path := tmp_path / "m.pth"
    )
    with caplog.at_level(logging.INFO, "frcnn"):
        assert load(path).model.rpn.head.cls_logits.weight.any()
    assert "under 'model'. --weights-key can choose: model_ema.module" in caplog.text
    assert not load(path, weights_key="model_ema.module").model.rpn.head.cls_logits.weight.any()


def test_class_names_come_from_the_file_unless_they_are_given(tmp_path, weights):
    data = {"CLASSES": ["__background__", "a", "b", "c"]}
    torch.save({"model_state_dict": weights, "data": data}, path := tmp_path / "m.pth")
    assert load(path).model.spec.class_names == ("a", "b", "c")
    assert load(path, class_names=["background", "x", "y", "z"]).model.spec.class_names == (
        "x",
        "y",
        "z",
    )
    assert "--min-size 640" in run("export", path, "-o", tmp_path / "m.onnx", code=1).stderr


def test_torchgeos_known_settings_come_before_those_of_arch(tmp_path, weights):
    content = {
        "state_dict": prefixed("model.", weights),
        "hyper_parameters": {"model": "faster-rcnn"},
    }
    torch.save(content, path := tmp_path / "m.ckpt")
    transform = load_source(str(path), arch="fasterrcnn_resnet50_fpn").model.spec.transform
    assert (transform.min_size, transform.mean, transform.std) == (None, (0, 0, 0), (1, 1, 1))


def test_anchors_and_sizes_are_never_guessed(tmp_path, belt_voc):
    model = stock("fasterrcnn_mobilenet_v3_large_fpn", **OPTIONS)
    torch.save(model.state_dict(), path := tmp_path / "my model; rm.pth")
    given = ["anchors", str(belt_voc), "--model", str(path), "--min-size", "96"]
    commands = [shlex.split(x) for x in run(*given, code=1).stderr.splitlines() if "--arch" in x]
    assert commands == [["frcnn", *given, "--arch", name] for name in STOCK if "mobile" in name]
    assert "--min-size 96 --max-size 640" in run(*commands[1][1:]).stderr


def test_no_stock_model_is_suggested_for_other_layers_and_assumptions_are_named(tmp_path, weights):
    torch.save(weights, path := tmp_path / "m.pth")
    message = run("export", path, "-o", tmp_path / "m.onnx", code=1).stderr
    assert "--arch" not in message
    assert "assuming that the FPN adds a pooled one" in message
    with pytest.raises(FrcnnError, match=r"3 groups.*5 feature maps.*assumes"):
        load_source(str(path), DEFAULTS | {"anchor_sizes": ((8, 16, 32),)})


def test_an_fpn_with_no_pooled_map_is_worked_out_from_the_anchors(tmp_path):
    model, sizes = resnet18(), ((16,), (32,), (64,), (128,))
    model.backbone.fpn.extra_blocks = None
    model.rpn.anchor_generator = AnchorGenerator(sizes, (0.5, 1, 2))
    torch.save(model.state_dict(), path := tmp_path / "m.pth")
    loaded = load_source(str(path), DEFAULTS | SMALL | {"anchor_sizes": sizes})
    assert_matches(reference_of(model), loaded.reference, [IMAGE])


def test_a_mobilenet_v3s_own_eps_is_used(tmp_path):
    torch.manual_seed(0)
    backbone, sizes = get_model("mobilenet_v3_large").features, ((32, 64),)
    backbone.out_channels = 960
    anchors = AnchorGenerator(sizes, (0.5, 1, 2))
    head = {"box_head": TwoMLPHead(960 * 49, 16), "box_predictor": FastRCNNPredictor(16, 2)}
    model = enliven(
        FasterRCNN(backbone, rpn_anchor_generator=anchors, **head, **OPTIONS, box_score_thresh=0)
    )
    torch.save(model.state_dict(), path := tmp_path / "m.pth")
    loaded = load_source(
        str(path), DEFAULTS | SMALL | {"anchor_sizes": sizes, "score_threshold": 0}
    )
    assert_matches(reference_of(model), loaded.reference, [IMAGE])


def test_eps_is_asked_for_only_where_it_matters(tmp_path):
    weights = stock("fasterrcnn_resnet50_fpn", **OPTIONS).state_dict()
    frozen = {name: tensor for name, tensor in weights.items() if "_tracked" not in name}

    def with_variances_scaled(factor):
        for name in [name.removesuffix("running_var") for name in frozen if "running_var" in name]:
            frozen[f"{name}running_var"] *= factor
            frozen[f"{name}weight"] *= factor**0.5
        torch.save(frozen, path := tmp_path / "m.pth")
        return path

    assert load(with_variances_scaled(1e4)).model.design.settings.norm_eps == 1e-5
    with pytest.raises(FrcnnError, match=r"(?s)--norm-eps 0\n.*--norm-eps 1e-05"):
        load(path := with_variances_scaled(1e-8))
    assert (
        load_source(str(path), DEFAULTS | SMALL | {"norm_eps": 0}).model.design.settings.norm_eps
        == 0
    )


def test_a_flipped_bit_or_a_nan_is_an_error(tmp_path, weights):
    torch.save(weights, path := tmp_path / "m.pth")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(FrcnnError, match=r"damaged.*CRC"):
        load(path)
    name = "roi_heads.box_predictor.bbox_pred.bias"
    torch.save(weights | {name: weights[name] * torch.nan}, path)
    with pytest.raises(FrcnnError, match=f"NaN or infinity in {name}"):
        load(path)


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("zipped", [True, False])
def test_loading_never_runs_a_pickles_code(tmp_path, weights, zipped, monkeypatch):
    monkeypatch.delattr(torch, "load")  # So that nothing rests on what it does with its options.
    path, trap = tmp_path / "m.pth", tmp_path / "ran"
    torch.save(
        {"model": weights, "x": Payload(str(trap))}, path, _use_new_zipfile_serialization=zipped
    )
    assert load(path).model.spec.levels == 5
    assert not trap.exists()


def test_a_whole_pickled_model_gets_the_two_lines_that_save_its_weights(
    tmp_path, demo_model, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    torch.save(demo_model, "whole.pth")
    with pytest.raises(FrcnnError, match="whole pickled model") as caught:
        load("whole.pth")
    exec("\n".join(map(str.strip, str(caught.value).splitlines()[-2:])), {"torch": torch})
    loaded = load_source("weights.pth", vars(ours_of(demo_model).design.settings))
    assert_same(loaded.reference.predict(IMAGE), reference_of(demo_model).predict(IMAGE), 1e-4)


def test_bad_checkpoints_are_named(tmp_path, weights):
    path = tmp_path / "m.pth"
    lacking = {name: tensor for name, tensor in weights.items() if "layer2.1.conv2" not in name}
    for content, message in (
        ({"a": torch.ones(1)}, "holds no torchvision"),
        (lacking, "Missing key"),
    ):
        torch.save(content, path)
        with pytest.raises(FrcnnError, match=message):
            load(path)
    as_safetensors = save({"a": torch.ones(50_000)})
    for data in (path.read_bytes()[:5000], as_safetensors[:50_000], b"just some text"):
        path.write_bytes(data)
        with pytest.raises(FrcnnError, match="cut short"):
            load(path)


def test_a_stored_format_1_checkpoint_still_opens(tmp_path, demo_model):
    header = (STORED / "checkpoint-format-1.json").read_text()
    save_file(
        demo_model.state_dict(), path := tmp_path / "m.safetensors", {"frcnn.checkpoint": header}
    )
    loaded = load_source(str(path))
    assert loaded.model.spec.class_names == ("washer", "nut", "bolt")
    assert_same(loaded.reference.predict(IMAGE), reference_of(demo_model).predict(IMAGE), 1e-4)


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_are_read_as_pytorch_reads_them(tmp_path, zipped):
    whole = torch.randn(6, 8)
    saved = {
        "views": [whole, whole[2:, ::3].T, whole[0, 0], torch.zeros(0, 3)],
        "types": [whole.to(getattr(torch, x)) for x in "half bfloat16 double int64 int32".split()],
        "parameter": nn.Parameter(whole * 2),
    }
    torch.save(saved, path := tmp_path / "m.pth", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(load_inert(path), torch.load(path), rtol=0, atol=0)
