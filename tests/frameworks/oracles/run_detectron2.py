"""Runs the real detectron2, in its own environment. `common` describes its jobs."""

import argparse
import os

import cv2
import torch
from common import answer, fill, jobs
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import build_model

NAMES = (
    (r"bottom_up.stem.conv1.norm", "body.bn1"),
    (r"bottom_up.stem", "body"),
    (r"bottom_up.res(\d)", lambda x: f"body.layer{int(x[1]) - 1}"),
    (r"conv(\d).norm", r"bn\1"),
    (r"shortcut.norm", "downsample.1"),
    (r"shortcut", "downsample.0"),
    (r"fpn_lateral(\d)", lambda x: f"fpn.inner_blocks.{int(x[1]) - 2}.0"),
    (r"fpn_output(\d)", lambda x: f"fpn.layer_blocks.{int(x[1]) - 2}.0"),
    (r"proposal_generator.rpn_head.conv", "rpn.head.conv.0.0"),
    (r"proposal_generator.rpn_head.objectness_logits", "rpn.head.cls_logits"),
    (r"proposal_generator.rpn_head.anchor_deltas", "rpn.head.bbox_pred"),
    (r"(box_head|box_predictor)\.\d", r"\1"),
    (r"box_head.fc(\d)", lambda x: f"box_head.fc{int(x[1]) + 5}"),
)


def train(cfg, labels):
    register_coco_instances(cfg.OUTPUT_DIR, {}, labels, os.path.dirname(labels))
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = (cfg.OUTPUT_DIR,)
    cfg.merge_from_list(
        ["SOLVER.MAX_ITER", 3, "SOLVER.IMS_PER_BATCH", 1, "DATALOADER.NUM_WORKERS", 0]
    )
    default_setup(cfg, argparse.Namespace())

    class Trainer(DefaultTrainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR)

    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()


def run(job, folder):
    cfg = get_cfg()
    own = os.path.isabs(job["config"])
    cfg.merge_from_file(job["config"] if own else model_zoo.get_config_file(job["config"]))
    cfg.merge_from_list([x for pair in job.get("options", {}).items() for x in pair])
    cfg.MODEL.DEVICE, cfg.OUTPUT_DIR, cfg.MODEL.WEIGHTS = (
        "cpu",
        str(folder),
        str(folder / "model.pth"),
    )
    model = build_model(cfg)
    fill(model, job, folder, NAMES, is_bgr=cfg.INPUT.FORMAT == "BGR", std=cfg.MODEL.PIXEL_STD[1])
    DetectionCheckpointer(model, str(folder)).save("model")
    if job.get("train_on"):
        return train(cfg, job["train_on"])
    (folder / "config.yaml").write_text(cfg.dump())
    predictor = DefaultPredictor(cfg)
    if job.get("repeats"):  # As its fastest user would run it.
        predictor.model.to(memory_format=torch.channels_last)

    def detect(image):
        found = predictor(image)["instances"]
        masks = found.pred_masks if found.has("pred_masks") else None
        return found.pred_boxes.tensor, found.scores, found.pred_classes, masks

    return answer(job, folder, cv2.imread, detect)


for pair in jobs():
    run(*pair)
