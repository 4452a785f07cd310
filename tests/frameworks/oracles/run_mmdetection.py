"""Runs the real MMDetection, in its own environment. `common` describes its jobs."""

import json
import os

import cv2
import mmdet
import torch
from common import answer, fill, jobs
from mmcv.transforms import Compose
from mmdet.apis import inference_detector, init_detector
from mmengine import Config
from mmengine.runner import Runner

NAMES = (
    (r"^backbone", "backbone.body"),
    (r"neck.lateral_convs.(\d).conv", r"backbone.fpn.inner_blocks.\1.0"),
    (r"neck.fpn_convs.(\d).conv", r"backbone.fpn.layer_blocks.\1.0"),
    (r"rpn_head.rpn_conv", "rpn.head.conv.0.0"),
    (r"rpn_head.rpn_cls", "rpn.head.cls_logits"),
    (r"rpn_head.rpn_reg", "rpn.head.bbox_pred"),
    (r"bbox_head\.\d", "bbox_head"),
    (r"roi_head.bbox_head.shared_fcs.(\d)", lambda x: f"roi_heads.box_head.fc{int(x[1]) + 6}"),
    (r"roi_head.bbox_head.fc_cls", "roi_heads.box_predictor.cls_score"),
    (r"roi_head.bbox_head.fc_reg", "roi_heads.box_predictor.bbox_pred"),
)


def train(cfg, labels, folder):
    with open(labels) as file:
        classes = tuple(item["name"] for item in json.load(file)["categories"])
    resize = next(step for step in cfg.test_dataloader.dataset.pipeline if step.type == "Resize")
    resize.scale = tuple(resize.scale)  # JSON has only lists.
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.update(batch_size=1, num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=os.path.dirname(labels), ann_file=labels)
        loader.dataset.update(data_prefix={"img": ""}, metainfo={"classes": classes})
    cfg.train_dataloader.dataset.pipeline[2] = resize
    cfg.train_dataloader.dataset.indices = 3
    cfg.test_evaluator.update(ann_file=labels, outfile_prefix=str(folder / "results"))
    cfg.val_dataloader = cfg.val_evaluator = cfg.val_cfg = None
    cfg.train_cfg.max_epochs, cfg.work_dir, cfg.load_from = (
        1,
        str(folder),
        str(folder / "model.pth"),
    )
    runner = Runner.from_cfg(cfg)
    runner.train()
    runner.test()


def run(job, folder):
    stock = os.path.join(os.path.dirname(mmdet.__file__), ".mim/configs")
    cfg = Config.fromfile(os.path.join(stock, job["config"]))
    cfg.merge_from_dict(job.get("options", {}))
    cfg.model.backbone.init_cfg = None  # Or it would download ImageNet's weights.
    model, picture = init_detector(cfg, palette="random", device="cpu"), cfg.model.data_preprocessor
    fill(model, job, folder, NAMES, is_bgr=not picture.bgr_to_rgb, std=picture.std[1])
    torch.save(
        {"meta": {"cfg": cfg.pretty_text}, "state_dict": model.state_dict()}, folder / "model.pth"
    )
    if job.get("train_on"):
        return train(cfg, job["train_on"], folder)
    steps = cfg.test_dataloader.dataset.pipeline
    steps = [step for step in steps if step.type != "LoadAnnotations"]
    pipeline = Compose([{"type": "mmdet.LoadImageFromNDArray"}, *steps[1:]])
    if job.get("repeats"):  # As its fastest user would run it.
        model.to(memory_format=torch.channels_last)
        for part in model.roi_head.modules():
            if hasattr(part, "roi_layers"):  # mmcv's RoIAlign misreads any other layout.
                part.register_forward_pre_hook(
                    lambda _, x: ([f.contiguous() for f in x[0]], *x[1:])
                )

    def detect(image):
        found = inference_detector(model, image, pipeline).pred_instances
        return found.bboxes, found.scores, found.labels, found.get("masks")

    return answer(job, folder, cv2.imread, detect)


for pair in jobs():
    run(*pair)
