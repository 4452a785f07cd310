"""Real models on real photos."""

import importlib.util
import json
from dataclasses import replace

import pytest
import torch

from benchmarks.engines import inspect_plan
from frcnn import Detector, FrcnnError
from frcnn.datasets import load_dataset
from frcnn.evaluation.accuracy import average_precision
from frcnn.evaluation.agreement import RULES, Agreement
from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
from frcnn.export import export_onnx
from frcnn.export.checks.rivals import check_against_rivals
from frcnn.media.inputs import find_images
from frcnn.runtime.model_files import read_model
from frcnn.sources.load import load_source
from frcnn.sources.source import from_torchvision
from tests.helpers import assert_matches, scene
from tests.torch_helpers import ours_of, reference_of

AP_LOST = {"fp32": 0.05, "fp16": 0.3, "int8": 1.0}


@pytest.fixture(scope="module")
def datasets(material, references):
    labels = material / "data/coco/instances.json"
    names = {item["id"]: item["name"] for item in json.loads(labels.read_text())["categories"]}
    coco = load_dataset(labels).for_classes([names.get(label, "-") for label in range(1, 91)])
    cells = load_dataset(material / "data/bccd", "test").for_classes(references.CELL_CLASSES)
    some = coco.subset(range(0, len(coco), 3))  # `frcnn verify` on all of them takes minutes.
    return {"cells": cells, "coco_small": some, "coco": some}


@pytest.fixture(scope="module")
def truth(references, datasets):
    """torchvision's detections, worked out once for each model."""
    known = {}

    def detections(name):
        if name not in known:
            reference = reference_of(getattr(references, name)())
            known[name] = [reference.predict(sample.path) for sample in datasets[name].samples]
        return known[name]

    return detections


@pytest.mark.parametrize(
    ("name", "precision", "target"),
    [
        pytest.param("cells", "fp32", "gpu", marks=pytest.mark.slow),
        ("cells", "fp16", "gpu"),
        ("cells", "fp32", "cpu"),
        ("cells", "int8", "cpu"),
        pytest.param("cells", "int8", "gpu", marks=pytest.mark.slow),
        pytest.param("coco_small", "fp32", "gpu", marks=pytest.mark.slow),
    ],
)
def test_an_export_meets_its_row_of_the_table(
    references, datasets, truth, material, tmp_path, name, precision, target
):
    calibration = None
    if precision == "int8":
        calibration = [
            sample.path for sample in load_dataset(material / "data/bccd", "val").samples[:32]
        ]
    model, samples = getattr(references, name)(), datasets[name].samples
    export_onnx(
        model,
        path := tmp_path / "m.onnx",
        precision=precision,
        target=target,
        calibration=calibration,
    )
    found = detector_rounding_as_gpu(read_model(path), "cpu").predict_batch(
        [s.path for s in samples]
    )
    agreement = Agreement(RULES[precision])
    for comparison in zip(samples, truth(name), found, strict=True):
        agreement.add(*comparison)
    assert agreement.holds, agreement.summary()
    lost = average_precision(samples, truth(name)) - average_precision(samples, found)
    assert lost <= AP_LOST[precision]
    if (precision, target) == ("int8", "gpu") and importlib.util.find_spec("tensorrt_rtx"):
        plan = inspect_plan(path, (480, 640))
        assert plan.activation_mb <= 60
        assert plan.convolutions_with_relu >= 18


@pytest.mark.slow
def test_resnet_50_at_800_pixels_matches_with_every_rewrite(references, datasets, tmp_path):
    export_onnx(model := references.coco(), path := tmp_path / "m.onnx", target="cpu")
    images = [sample.path for sample in datasets["coco"].samples[:3]]
    assert_matches(reference_of(model), Detector(path), images)


def with_anchors_scaled(model, factor):
    sizes = ours_of(model).design.settings.anchor_sizes
    return from_torchvision(
        model, None, {"anchor_sizes": tuple(tuple(x * factor for x in g) for g in sizes)}
    )


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize(
    ("name", "right"), [("cells", "16,32,64,128,256"), ("coco_small", "32,64,128,256,512")]
)
def test_wrong_anchors_fail_the_export_and_the_right_ones_are_named(
    references, datasets, tmp_path, name, right, factor
):
    images = [sample.path for sample in datasets[name].samples[:8]]
    with pytest.raises(FrcnnError, match=f"--anchor-sizes {right}\\."):
        export_onnx(
            with_anchors_scaled(getattr(references, name)(), factor),
            tmp_path / "m.onnx",
            check=images,
        )


@pytest.mark.parametrize("name", [pytest.param("cells", marks=pytest.mark.slow), "coco_small"])
def test_right_settings_are_accepted_whatever_the_images(references, material, name, caplog):
    model = replace(from_torchvision(getattr(references, name)()), is_guessed=name == "cells")
    for folder in ("coco/images", "bccd/JPEGImages", "voc/JPEGImages"):
        first, *others = find_images(material / "data" / folder)[:4]
        check_against_rivals(model, [first])
        check_against_rivals(model, others)
    with caplog.at_level("INFO", "frcnn"):
        caplog.clear()
        check_against_rivals(model, [scene() * 0])
    assert "too little to judge" in caplog.text


@pytest.mark.parametrize(
    ("wrong", "cure"),
    [
        ({"image_mean": (0,), "image_std": (1,)}, "normalisation.*--image-mean 0.485"),
        ({"min_size": 608, "max_size": 1013}, "input size.*--min-size (288|320) "),
    ],
)
def test_a_checkpoints_wrong_input_settings_fail_the_export(
    references, datasets, tmp_path, wrong, cure
):
    model, images = references.cells(), [sample.path for sample in datasets["cells"].samples[:6]]
    torch.save(model.state_dict(), path := tmp_path / "m.pth")
    source = load_source(str(path), vars(ours_of(model).design.settings) | wrong)
    with pytest.raises(FrcnnError, match=cure):
        export_onnx(source, tmp_path / "m.onnx", check=images)
