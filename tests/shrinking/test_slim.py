import copy
import importlib.util
import itertools
import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import Bottleneck, ResNet

from frcnn import FrcnnError
from frcnn.datasets.scenes import make_scene
from frcnn.runtime.model_files import read_model
from frcnn.shrinking import slim as slimming
from frcnn.shrinking.distilling import distil, prepared
from frcnn.shrinking.moments import Moments, measure_moments
from frcnn.shrinking.narrowing import _best_channels, _best_directions, _encoder, _narrow_space
from frcnn.shrinking.raw_answers import Pass
from frcnn.shrinking.spaces import Space, find_spaces
from frcnn.shrinking.student import folded_copy
from frcnn.shrinking.work import total_work, work_by_layer
from frcnn.sources.load import load_source
from frcnn.sources.round_trip import as_checkpoint_would_load
from tests.helpers import run, scene
from tests.torch_helpers import enliven, ours_of, stock, tiny

SMALL = {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n_test": 30}


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlabelled")
    for seed in range(24):
        make_scene(500 + seed, (240, 320)).image.save(folder / f"{seed:02}.png")
    return folder


def words(images, output, steps=50):
    return [
        "slim",
        "demo",
        images,
        "-o",
        output,
        "--factor",
        2,
        "--steps",
        steps,
        "--device",
        "cpu",
    ]


@pytest.fixture(scope="module")
def slimmed(unlabelled, belt_voc, tmp_path_factory):
    path = tmp_path_factory.mktemp("slimmed") / "m.safetensors"
    return path, json.loads(run(*words(unlabelled, path), "--val", belt_voc, "--json").stdout)


def test_it_meets_the_factor_and_keeps_the_accuracy(slimmed):
    path, report = slimmed
    assert 2 <= report["multiply_adds"]["original"] / report["multiply_adds"]["slimmed"] < 2.3
    assert report["AP"]["slimmed"] > report["AP"]["original"] - 8
    assert "It is a different model. On 3 held-out images" in report["notes"][0]
    assert sorted(file.name for file in path.parent.iterdir()) == ["m.png", "m.safetensors"]


def test_the_checkpoint_needs_no_options(slimmed, belt_voc, unlabelled, tmp_path):
    path, report = slimmed
    run("export", path, "-o", exported := tmp_path / "m.onnx", "--precision", "fp16")
    assert json.loads(run("eval", exported, belt_voc, "--json").stdout)["AP"] == pytest.approx(
        report["AP"]["slimmed"], abs=0.5
    )
    run(
        "train",
        belt_voc,
        "--init",
        path,
        "--epochs",
        1,
        "--device",
        "cpu",
        "-o",
        trained := tmp_path / "t.safetensors",
    )
    assert read_model(exported).spec.trained_on == (240, 320)
    assert (
        total_work(load_source(str(trained)).model).multiply_adds
        == report["multiply_adds"]["slimmed"]
    )
    if importlib.util.find_spec("tensorrt_rtx"):
        run("build", exported, "-o", tmp_path / "m.engine")


def test_a_stopped_run_resumes_to_the_same_weights(slimmed, unlabelled, tmp_path, monkeypatch):
    def stopping(*arguments):
        yield from itertools.islice(distil(*arguments), 30)
        raise KeyboardInterrupt

    command = words(unlabelled, path := tmp_path / "m.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(slimming, "distil", stopping)
        patch.setattr(slimming, "_SAVE_EVERY_S", 0)
        run(*command, code=1)
    assert not path.exists()
    assert "add --resume" in run(*command, code=1).stderr
    assert "another model, images" in run(*command, "--resume", "--seed", 1, code=1).stderr
    monkeypatch.delattr(slimming, "make_student")
    run(*command, "--resume")
    torch.testing.assert_close(load_file(path), load_file(slimmed[0]), atol=1e-4, rtol=0)


def test_images_and_factors_that_cannot_work_are_refused(unlabelled, photos, tmp_path):
    output = tmp_path / "m.safetensors"
    assert "too few" in run(*words(photos, output), code=1).stderr
    assert "at its narrowest" in run(*words(unlabelled, output), "--factor", 500, code=1).stderr
    for i in range(16):
        Image.new("RGB", (64, 48)).save(tmp_path / f"{i}.png")
    assert "finds nothing" in run(*words(tmp_path, output), code=1).stderr
    with pytest.raises(FrcnnError, match="cannot describe this model's layers"):
        folded_copy(ours_of(tiny()))


def two_stages(options, **heads):
    """A detector on the start of a bottleneck ResNet."""
    torch.manual_seed(0)
    body, anchors = (
        ResNet(Bottleneck, [1, 2, 1, 1], **options),
        AnchorGenerator((16, 32, 64), (0.5, 1, 2)),
    )
    norm = nn.BatchNorm2d if heads else None
    backbone = BackboneWithFPN(
        body, {"layer1": "0", "layer2": "1"}, [256, 512], 32, norm_layer=norm
    )
    return enliven(FasterRCNN(backbone, 3, rpn_anchor_generator=anchors, **heads, **SMALL))


MODELS = {
    "ResNeXt": lambda: two_stages({"groups": 32, "width_per_group": 4}),
    "MobileNet": lambda: stock("fasterrcnn_mobilenet_v3_large_fpn", **SMALL),
    "the second version's heads": lambda: two_stages(
        {},
        rpn_head=RPNHead(32, 3, conv_depth=2),
        box_head=FastRCNNConvFCHead((32, 7, 7), [32, 32], [1024], nn.BatchNorm2d),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_can_be_narrowed_and_a_checkpoint_holds_the_result(name):
    """Narrowed to their own width, even in another basis, layers must change nothing."""
    model = folded_copy(ours_of(MODELS[name]()))
    spaces, image = find_spaces(model), prepared(scene(0, (96, 128)), model.spec.transform)
    written = {layer for space in spaces for layer in (*space.writers, *space.depthwise)}
    last_layers = {"cls_logits", "bbox_pred", "cls_score"}
    assert {x.split(".")[-1] for x in work_by_layer(model).keys() - written} == last_layers

    moments = measure_moments(model, spaces, [image])
    whole, half = copy.deepcopy(model), copy.deepcopy(model)
    for space in spaces:
        identity = torch.eye(space.width, dtype=torch.float64)
        _narrow_space(whole, space, _encoder(space, identity), moments)
        _narrow_space(half, space, _encoder(space, identity[::2]), moments)
    rois = Pass(model, *image).proposals()
    box_tensors = (Pass(x, *image).finish(rois)[:4] for x in (whole, model))
    for ours, theirs in zip(*box_tensors, strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-3 * theirs.abs().max().item(), rtol=0)
    assert total_work(half).multiply_adds < 0.35 * total_work(model).multiply_adds
    assert as_checkpoint_would_load(half)


@pytest.mark.parametrize("is_linear", [True, False])
@pytest.mark.parametrize("groups", [1, 2])
def test_channels_that_repeat_others_or_that_nothing_needs_go_first(is_linear, groups):
    """Of 64 channels, 16 matter. The rest are multiples of those, or have no gradient."""
    torch.manual_seed(0)
    useful = torch.randn(4000, 16)
    values = torch.cat([useful, useful * 3, torch.randn(4000, 32) * 2], 1)
    gradients = torch.cat([torch.randn(4000, 32), torch.zeros(4000, 32)], 1)
    order = torch.arange(64).view(4, 2, 8).transpose(0, 1).flatten()
    moments = Moments(64, values.device)
    moments.add(values[:, order], gradients[:, order])
    space = Space(64, groups=groups, is_linear=is_linear and groups == 1)
    losses = (_best_directions if space.is_linear else _best_channels)(space, [moments]).losses
    assert losses[16] < 0.01 * (moments.gradients * moments.values).sum()
