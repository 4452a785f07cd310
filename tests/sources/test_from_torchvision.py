"""Our model in PyTorch, made from torchvision models of many kinds."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from frcnn import Detector, FrcnnError
from frcnn.evaluation.agreement import measure_agreement
from frcnn.models.freeze import freeze, with_fixed_shapes
from frcnn.runtime.backends.cpu.backend import HostBackend
from frcnn.sources.source import from_model, from_torchvision
from frcnn.sources.torch_detector import _runner, torch_detector
from tests.helpers import assert_matches, assert_same, scene
from tests.torch_helpers import one_map_backbone, ours_of, reference_of, tiny

IMAGES = [scene(0, (120, 160)), scene(1, (200, 131))]


class PreActivation(nn.Module):
    """Its convolution feeds a batch norm and a skip connection, so the two must not be folded."""

    out_channels = 8

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8)

    def forward(self, x):
        x = self.conv(x)
        return x + self.norm(x).relu()


def fpn(name="resnet18", **options):
    return resnet_fpn_backbone(
        backbone_name=name, weights=None, norm_layer=nn.BatchNorm2d, **options
    )


FIVE = ((8,), (16,), (32,), (64,), (128,))
MODELS = {
    "ResNet-101, custom anchors": lambda: tiny(fpn("resnet101"), sizes=FIVE),
    "a pyramid that skips a stride": lambda: tiny(fpn(returned_layers=[1, 3]), sizes=FIVE[:3]),
    "one class": lambda: tiny(classes=1),
    "fixed_size": lambda: tiny(fixed_size=(150, 90)),
    "no padding": lambda: tiny(size_divisible=1),
    "other thresholds": lambda: tiny(
        rpn_score_thresh=0.6, rpn_nms_thresh=0.4, box_score_thresh=0.2, box_nms_thresh=0.8
    ),
    "other box weights": lambda: tiny(bbox_reg_weights=(1, 2, 3, 4), box_detections_per_img=2000),
    "one mean and std": lambda: tiny(image_mean=[0.5], image_std=[0.2]),
    "a norm that cannot be folded": lambda: tiny(PreActivation()),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_torchvision(name):
    model = MODELS[name]()
    assert_matches(reference_of(model), torch_detector(ours_of(model), device="cpu"), IMAGES)


@pytest.mark.parametrize("name", MODELS)
def test_a_reference_made_from_our_model_is_the_model_that_it_came_from(name):
    source = from_torchvision(MODELS[name]())
    rebuilt = from_model(source.model).reference
    assert_same(rebuilt.predict(IMAGES[1]), source.reference.predict(IMAGES[1]))


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ({"min_size": 64, "max_size": 99}, {"min_size": 64, "max_size": 99}),
        ({"proposals": 9}, {"rpn_post_nms_top_n_test": 9}),
        ({"level_proposals": 9}, {"rpn_pre_nms_top_n_test": 9}),
        ({"rpn_nms_threshold": 0.2}, {"rpn_nms_thresh": 0.2}),
        ({"rpn_score_threshold": 0.9}, {"rpn_score_thresh": 0.9}),
        ({"nms_threshold": 0.1}, {"box_nms_thresh": 0.1}),
        ({"score_threshold": 0.4}, {"box_score_thresh": 0.4}),
        ({"max_detections": 3}, {"box_detections_per_img": 3}),
        ({"image_mean": (0.1,), "image_std": (1,)}, {"image_mean": [0.1], "image_std": [1]}),
        ({"anchor_sizes": ((9, 50),)}, {"sizes": ((9, 50),)}),
        ({"aspect_ratios": (0.3, 1.1, 7)}, {"ratios": (0.3, 1.1, 7)}),
        ({"sampling_ratio": 1}, {"pool": MultiScaleRoIAlign(["0"], 7, 1)}),
        ({"sampling_ratio": 0}, {"pool": MultiScaleRoIAlign(["0"], 7, -1)}),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_does_what_torchvisions_option_does(overrides, options):
    source, theirs = from_torchvision(model := tiny()), tiny(**options)
    theirs.load_state_dict(model.state_dict())
    before = source.reference.predict(IMAGES[0])
    changed = source.with_settings(overrides)
    for candidate in (torch_detector(changed.model, device="cpu"), changed.reference):
        assert_matches(reference_of(theirs), candidate, IMAGES)
    assert before.scores.tolist() != changed.reference.predict(IMAGES[0]).scores.tolist()
    assert_same(source.reference.predict(IMAGES[0]), before)


@pytest.mark.parametrize(
    "overrides",
    [{"drop_levels": 1}, {"resize": False, "max_size": 256}, {"norm_eps": 0.1}],
    ids=str,
)
def test_settings_that_torchvision_has_no_option_for_match_its_code(overrides):
    source = from_torchvision(tiny(fpn(), sizes=FIVE))
    changed = source.with_settings(overrides)
    assert_matches(changed.reference, torch_detector(changed.model, device="cpu"), IMAGES)
    assert not measure_agreement(source.reference, changed.reference, IMAGES, "fp32").holds


def test_an_option_can_mend_a_value_that_would_be_refused():
    model = tiny(rpn_pre_nms_top_n_test=6000, pool=MultiScaleRoIAlign(["0"], 7, 0))
    assert ours_of(model, level_proposals=500, sampling_ratio=2).spec.level_top_n == 500


@pytest.mark.parametrize("channels", [1, 4])
def test_other_numbers_of_channels_are_all_used(channels):
    model = tiny(channels=channels)
    pixels = np.dstack([IMAGES[0], IMAGES[0][::-1, :, 0]])[..., -channels:]
    expected = model([torch.from_numpy(pixels.copy()).permute(2, 0, 1) / 255])[0]
    found = torch_detector(ours_of(model), device="cpu").predict(pixels)
    np.testing.assert_allclose(found.boxes, expected["boxes"].detach(), atol=0.01)
    if channels == 4:
        with pytest.raises(FrcnnError, match="takes 4 channels"):
            torch_detector(ours_of(model), device="cpu").predict(IMAGES[0])


@pytest.mark.parametrize(("rounds", "candidates"), [(1, 1024), (24, 100)])
def test_the_host_finishes_an_nms_that_hit_its_bounds(rounds, candidates):
    model = tiny(classes=12, box_nms_thresh=0.2, rpn_nms_thresh=0.3)
    ours = with_fixed_shapes(freeze(ours_of(model), "fp32"))
    ours.rpn.nms.rounds = ours.roi_heads.nms.nms.rounds = rounds
    ours.roi_heads.nms.candidates = candidates
    run, statuses = _runner(ours), []

    def watched(inputs):
        outputs = run(inputs)
        statuses.append(outputs["status"].item())
        return outputs

    detector = Detector.from_backend(HostBackend(ours.spec, "test", watched))
    assert assert_matches(reference_of(model), detector, IMAGES).share == 1
    assert statuses == ([3, 2] if rounds == 1 else [2]) * 2


def test_parameters_keep_torchvisions_names(demo_model):
    assert list(ours_of(demo_model).state_dict()) == list(demo_model.state_dict())


def test_scales_that_torchvision_cached_from_a_strip_are_not_used(demo_model):
    reference = reference_of(demo_model)
    demo_model([torch.rand(3, 30, 2000)])
    assert_matches(reference, torch_detector(ours_of(demo_model), device="cpu"), [scene()])


class OwnForward(FasterRCNN):
    def forward(self, images):
        return super().forward([1 - image for image in images])


class OwnResize(GeneralizedRCNNTransform):
    def resize(self, image, target=None):
        return image, target


def changed(change):
    change(model := tiny())
    return model


def anchors(*arguments):
    return changed(lambda m: setattr(m.rpn, "anchor_generator", AnchorGenerator(*arguments)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: changed(lambda m: setattr(m, "__class__", OwnForward)), "OwnForward.*forward"),
        (
            lambda: changed(lambda m: setattr(m.transform, "__class__", OwnResize)),
            "OwnResize.*resize",
        ),
        (lambda: changed(lambda m: setattr(m.rpn, "filter_proposals", print)), "filter_proposals"),
        (lambda: changed(lambda m: m.roi_heads.register_forward_hook(print)), "forward hook"),
        (one_map_backbone, r"\(Sequential\) is not torchvision's FasterRCNN"),
        (lambda: anchors(((32,),), (0.5, 1, 2, 3)), "makes 4 anchors.*predicts 6"),
        (lambda: anchors(((16, 32),) * 6, (0.5, 1, 2)), "6 groups.*1 feature maps"),
        (lambda: tiny(rpn_pre_nms_top_n_test=6000), "6000.*3840"),
        (lambda: changed(lambda m: setattr(m.transform, "max_size", 10**6)), "1 to 8192"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(make, message):
    with pytest.raises(FrcnnError, match=message):
        from_torchvision(make())


def test_class_names_must_be_as_many_as_the_classes():
    with pytest.raises(FrcnnError, match="needs 2 class names, and got 3"):
        from_torchvision(tiny(), ["a", "b", "c"])


class Wrapper(nn.Module):
    def __init__(self, before=lambda images: images, after=lambda found: found):
        super().__init__()
        self.net, self.before, self.after = tiny(), before, after

    def forward(self, images, targets=None):
        return self.after(self.net(self.before(images)))


def test_wrappers_that_only_pass_things_on_are_taken_off():
    expected, part_compiled = reference_of(tiny()).predict(IMAGES[0]), tiny()
    part_compiled.backbone = torch.compile(part_compiled.backbone)
    for wrapped in (Wrapper(), nn.DataParallel(torch.compile(Wrapper())), part_compiled):
        assert_same(reference_of(wrapped).predict(IMAGES[0]), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"before": lambda images: [image.mul_(2) for image in images]},
        {"after": lambda found: [{k: v[x["scores"] > 0] for k, v in x.items()} for x in found]},
    ],
)
def test_a_wrapper_that_does_more_is_told_what_to_return(change):
    with pytest.raises(FrcnnError, match=r"return its `\.net`"):
        ours_of(Wrapper(**change))
