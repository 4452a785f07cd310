"""Models to time with nothing to download. The stock ones have seeded weights."""

from typing import Any

import torch

from tests.heads.models import with_heads
from tests.torch_helpers import stock


def resnet50_v2() -> Any:
    return stock("fasterrcnn_resnet50_fpn_v2")


def mask_resnet50() -> Any:
    return stock("maskrcnn_resnet50_fpn")


def small_masks() -> Any:
    """The tests' trained Mask R-CNN, made to keep 100 detections in any photo."""
    model = with_heads("mask")
    model.roi_heads.score_thresh = 0.0
    return model


def mobilenet() -> Any:
    """Its last layers are damped, or on photos all its best scores would tie at 1."""
    model = stock("fasterrcnn_mobilenet_v3_large_fpn")
    head, predictor = model.rpn.head, model.roi_heads.box_predictor
    with torch.no_grad():
        for layer in (head.cls_logits, head.bbox_pred, predictor.cls_score, predictor.bbox_pred):
            layer.weight /= 10
    return model
