"""Stock models with seeded weights, to time their layers with nothing to download."""

from typing import Any

import torch

from tests.torch_helpers import stock


def resnet50_v2() -> Any:
    return stock("fasterrcnn_resnet50_fpn_v2")


def mobilenet() -> Any:
    """Its last layers are damped, or on photos all its best scores would tie at 1."""
    model = stock("fasterrcnn_mobilenet_v3_large_fpn")
    head, predictor = model.rpn.head, model.roi_heads.box_predictor
    with torch.no_grad():
        for layer in (head.cls_logits, head.bbox_pred, predictor.cls_score, predictor.bbox_pred):
            layer.weight /= 10
    return model
