"""Against the real detectron2 and MMDetection. `make test-frameworks` runs these."""

import json

import numpy as np
import pytest

from frcnn.evaluation.answers import Answers
from frcnn.sources.load import load_source
from frcnn.sources.torch_detector import torch_detector
from tests.frameworks.cases import CLASS_NAMES, FRAMEWORKS, RECORDED, ask, recorded_answers
from tests.frameworks.record import record
from tests.frameworks.stock import STOCK, write_coco_weights, write_photos
from tests.heads.scenes import write_coco
from tests.helpers import assert_matches, run

pytestmark = [pytest.mark.frameworks, pytest.mark.parametrize("framework", FRAMEWORKS)]
THIN_ANCHORS = {
    "detectron2": {"MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.05, 12.0, 25.0]]},
    "mmdetection": {"model.rpn_head.anchor_generator.ratios": [0.05, 12.0, 25.0]},
}


def test_the_recorded_answers_are_still_the_frameworks(framework, tmp_path, images):
    for case in record(framework, tmp_path):
        fresh = Answers(tmp_path / case / "answers.jsonl", images, CLASS_NAMES, None)
        assert_matches(fresh, recorded_answers(case, images), images)
        assert (tmp_path / case / "shapes.txt").read_text() == (
            RECORDED / case / "shapes.txt"
        ).read_text()


def test_the_default_resnet_50s_match_on_photos(framework, references, material, tmp_path):
    photos = write_photos(material / "data/coco/images", tmp_path)
    weights = write_coco_weights(references.coco(), tmp_path)
    jobs = [
        {"config": config, "weights": weights, "images": photos, "folder": tmp_path / kind}
        for kind, config in STOCK[framework].items()
    ]
    # These weights find nothing long and thin, until their anchors are.
    thin = {"options": THIN_ANCHORS[framework], "images": photos[:1], "folder": tmp_path / "thin"}
    jobs.append(jobs[0] | thin)
    ask(framework, jobs, tmp_path)
    for job in jobs:
        model, own = load_source(str(job["folder"] / "model.pth")).model, job["images"]
        answers = Answers(job["folder"] / "answers.jsonl", own, model.spec.class_names, None)
        assert assert_matches(answers, torch_detector(model, device="cpu"), own).pairs > 20
    boxes = answers.predict(photos[0]).boxes
    sides = np.sort(boxes[:, 2:] - boxes[:, :2])
    assert (sides[:, 1] > 7 * sides[:, 0]).sum() > 3


SMALL = {
    "detectron2": {
        "MODEL.RESNETS.DEPTH": 18,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
        "MODEL.FPN.OUT_CHANNELS": 128,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 512,
        "MODEL.ROI_HEADS.NUM_CLASSES": 3,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": 16,
        "INPUT.MASK_FORMAT": "bitmask",
        "INPUT.MIN_SIZE_TRAIN": [240],
        "INPUT.MIN_SIZE_TEST": 240,
    },
    "mmdetection": {
        "model.backbone.depth": 18,
        "model.neck": {"in_channels": [64, 128, 256, 512], "out_channels": 128},
        "model.rpn_head": {"in_channels": 128, "feat_channels": 128},
        "model.roi_head.bbox_roi_extractor.out_channels": 128,
        "model.roi_head.mask_roi_extractor.out_channels": 128,
        "model.roi_head.bbox_head": {"in_channels": 128, "fc_out_channels": 512, "num_classes": 3},
        "model.roi_head.mask_head": {"in_channels": 128, "conv_out_channels": 16, "num_classes": 3},
        "test_dataloader.dataset.pipeline.1.scale": [400, 240],
    },
}
WRITTEN = {
    "detectron2": ("model_final.pth", "coco_instances_results.json"),
    "mmdetection": ("epoch_1.pth", "results.segm.json"),
}


def test_a_model_that_it_trained_is_exported_from_its_own_files(framework, references, tmp_path):
    labels = write_coco(tmp_path, 4)
    content = json.loads(labels.read_text())
    for item in content["annotations"]:  # They train on polygons or run lengths, but not on a mix.
        x, y, width, height = item["bbox"]
        item["segmentation"], item["iscrowd"] = [[x, y, x + width, y, x, y + height]], 0
        del item["keypoints"]
    labels.write_text(json.dumps(content))
    arrays = {name: x.numpy() for name, x in references.cells().state_dict().items()}
    np.savez(weights := tmp_path / "cells.npz", classes=[1, 2, 3], **arrays)
    job = {"config": STOCK[framework]["mask"], "options": SMALL[framework], "weights": weights}
    ask(framework, [job | {"folder": (folder := tmp_path / "run"), "train_on": labels}], tmp_path)

    checkpoint, results = (folder / name for name in WRITTEN[framework])
    run("export", checkpoint, "-o", model := tmp_path / "m.onnx", "--target", "cpu")
    said = run("verify", results, model, *tmp_path.glob("*.png"), "--dataset", labels).stdout
    assert "with their masks" in said
    assert ("washer" in run("info", model).stdout) == (framework == "mmdetection")
