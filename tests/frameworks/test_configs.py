"""The two config readers: what they refuse, and that nothing else comes out of them."""

import random

import numpy as np
import pytest
import yaml

from frcnn import FrcnnError
from frcnn.sources.frameworks import detectron2_config, mmdetection_config
from frcnn.sources.frameworks.python_text import read_assignments
from frcnn.sources.frameworks.section import Section
from tests.frameworks.cases import RECORDED, config_of
from tests.helpers import mutations

VERSION_2 = """
"A docstring, as some configs have."
norm = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
steps = [dict(type='Resize', keep_ratio=True), dict(type='RandomFlip'),
         dict(type='Normalize', mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]),
         dict(type='Pad', size_divisor=32), dict(type='Collect', keys=['img'])]
data = dict(test=dict(pipeline=[
    dict(type='LoadImageFromFile'),
    dict(type='MultiScaleFlipAug', img_scale=(401, 160), flip=False, transforms=steps)]))
test_cfg = dict(
    rpn=dict(nms_across_levels=False, nms_pre=300, nms_post=400, max_num=400, nms_thr=0.7,
             min_bbox_size=0),
    rcnn=dict(score_thr=0.05, nms=dict(type='nms', iou_thr=0.5), max_per_img=25))
work_dir = 'C:\\models\\d' + str(1)
"""


def detectron2(text, folder, **options):
    (path := folder / "config.yaml").write_text(text)
    config = detectron2_config.read_config(path)
    return detectron2_config.describe(config, path.name, **{"boxes_only": False} | options)


def mmdetection(text):
    config = Section([read_assignments(text, "config.py")], "config.py")
    return mmdetection_config.describe(config, "config.py", boxes_only=False)


def on_the_base(text):
    return f"_BASE_: {config_of('detectron2-cascade')}\n{text}"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (
            "MODEL: {RESNETS: {DEFORM_ON_PER_STAGE: [false, true, true, true]}}",
            "DEFORM_ON_PER_STAGE",
        ),
        ("MODEL: {BACKBONE: {NAME: build_resnet_backbone}}", "build_resnet_backbone"),
        ("MODEL: {PROPOSAL_GENERATOR: {NAME: RRPN}}", "RRPN"),
        ("MODEL: {RESNETS: {NORM: GN}}", "RESNETS.NORM = 'GN'"),
        ("MODEL: {ROI_BOX_HEAD: {POOLER_TYPE: ROIPool}}", "ROIPool"),
        ("MODEL: {ROI_HEADS: {SOFT_NMS_ENABLED: true}}", "ROI_HEADS.SOFT_NMS_ENABLED"),
        ("MODEL: {KEYPOINT_ON: true}", "--boxes-only"),
        ("TEST: {AUG: {ENABLED: true}}", "TEST.AUG.ENABLED"),
        ("INPUT: {MIN_SIZE_TEST: large}", "MIN_SIZE_TEST is not valid"),
        ("MODEL: {PIXEL_STD: !!python/object/apply:os.mkdir [ran]}", "PIXEL_STD"),
    ],
)
def test_detectron2s_other_settings_are_refused_by_name(text, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FrcnnError, match=named):
        detectron2(on_the_base(text), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_detectron2s_configs_are_read_as_people_save_them(tmp_path):
    clean = detectron2(on_the_base("MODEL: {PIXEL_STD: [1.0, 2.0, 3.0]}"), tmp_path)
    for text in (
        "MODEL:\r\n  PIXEL_STD: (1, 2, 3)\r\n",
        "MODEL: {PIXEL_STD: !!python/tuple [1, 2, 3], ROI_HEADS: {SCORE_THRESH_TEST: 5e-2}}",
    ):
        assert detectron2("\ufeff" + on_the_base(text), tmp_path) == clean
    assert not detectron2(
        on_the_base("MODEL: {KEYPOINT_ON: true}"), tmp_path, boxes_only=True
    ).has_masks
    for text, problem in (("_BASE_: config.yaml", "circle"), ("model: {}", "LazyConfig")):
        with pytest.raises(FrcnnError, match=problem):
            detectron2(text, tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("depth=18", "depth=18, dcn=dict(type='DCN')", "backbone.dcn"),
        ('type="nms", iou_threshold=0.5', 'type="soft_nms", iou_threshold=0.5', "soft_nms"),
        ('"CascadeRoIHead"', '"CascadeRoIHead", shared_head=dict(type="ResLayer")', "shared_head"),
        ('"CascadeRCNN"', '"HybridTaskCascade"', "HybridTaskCascade"),
        ('"RPNHead"', '"OrientedRPNHead"', "OrientedRPNHead"),
        ("num_outs=5", "num_outs=5, attention=True", "neck.attention"),
        ("keep_ratio=True", "keep_ratio=False", "keep_ratio"),
        ('"PackDetInputs"', '"CenterCrop"', "CenterCrop"),
        ("nms_pre=300", "nms_pre=open('ran', 'w')", "code, which frcnn never runs"),
        ("default_scope", "import os\ndefault_scope", "Line 1"),
        ("default_scope", "_base_ = 'other.py'\ndefault_scope", "_base_"),
    ],
)
def test_mmdetections_other_settings_are_refused_by_name(old, new, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = config_of("mmdetection-cascade").read_text()
    assert old in text
    with pytest.raises(FrcnnError, match=named):
        mmdetection(text.replace(old, new, 1))
    assert not (tmp_path / "ran").exists()


def as_version_2():
    model = read_assignments(config_of("mmdetection-cascade").read_text(), "")["model"]
    del model["data_preprocessor"], model["test_cfg"]
    return f"model = {model!r}\n{VERSION_2}".replace("output_size", "out_size")


def test_version_2s_layout_describes_the_same_model():
    assert mmdetection(as_version_2()) == mmdetection(config_of("mmdetection-cascade").read_text())


def damaged(text, rng, count):
    for _ in range(count):
        start = rng.randrange(len(text))
        filler = rng.choice(
            ["", "[", ")", "\0", "\n", ": ", "&a *a", "!!x ", "9" * 5000, "(" * 999]
        )
        yield text[:start] + filler + text[start + rng.randrange(12) :]


def test_a_fuzz_of_both_gives_only_our_own_errors(tmp_path):
    rng, outcomes = np.random.default_rng(0), []
    base = yaml.safe_load((RECORDED / "detectron2-base.yaml").read_text())
    own = yaml.safe_load(config_of("detectron2-mask").read_text())
    whole = base | {"MODEL": base["MODEL"] | {x: own["MODEL"][x] for x in ("MASK_ON", "PIXEL_STD")}}
    texts = [
        *map(yaml.dump, mutations(whole, rng, 300)),
        *damaged(yaml.dump(whole), random.Random(0), 300),
    ]
    trials = [(lambda text: detectron2(text, tmp_path), text) for text in texts]
    for text in (config_of("mmdetection-mask").read_text(), as_version_2()):
        values = {k: v for k, v in read_assignments(text, "").items() if k != "work_dir"}
        changed = (
            "".join(f"{k} = {v!r}\n" for k, v in x.items()) for x in mutations(values, rng, 600)
        )
        trials += [(mmdetection, x) for x in (*changed, *damaged(text, random.Random(1), 200))]
    for read, text in trials:
        try:
            outcomes.append(bool(read(text)))
        except FrcnnError:
            outcomes.append(False)
    assert 100 < sum(outcomes) < len(outcomes) - 1000
