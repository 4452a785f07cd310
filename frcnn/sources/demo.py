"""The demo model: a small torchvision Faster R-CNN that finds washers, nuts and bolts."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from frcnn.datasets.scenes import CLASS_NAMES

WEIGHTS = Path(__file__).with_name("demo.pt")


def demo_body() -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        halve = Conv2dNormActivation(inputs, outputs, stride=2)
        return nn.Sequential(halve, BasicBlock(outputs, outputs))

    return nn.Sequential(
        OrderedDict(
            stem=Conv2dNormActivation(3, 16, stride=2),
            stride4=Conv2dNormActivation(16, 32, stride=2),
            stride8=stage(32, 48),
            stride16=stage(48, 64),
            stride32=stage(64, 80),
        )
    )


def untrained_demo() -> FasterRCNN:
    """The demo's layers and settings, with random weights."""
    maps = {"stride8": "0", "stride16": "1", "stride32": "2"}
    return FasterRCNN(
        BackboneWithFPN(demo_body(), maps, [48, 64, 80], out_channels=48),
        min_size=256,
        max_size=448,
        rpn_anchor_generator=AnchorGenerator(((28,), (48,), (80,), (128,)), (0.5, 1.0, 2.0)),
        rpn_pre_nms_top_n_train=400,
        rpn_pre_nms_top_n_test=200,
        rpn_post_nms_top_n_train=400,
        rpn_post_nms_top_n_test=150,
        box_roi_pool=MultiScaleRoIAlign(list(maps.values()), 7, 2, canonical_scale=64),
        box_head=TwoMLPHead(48 * 7 * 7, 128),
        box_predictor=FastRCNNPredictor(128, len(CLASS_NAMES) + 1),
        box_batch_size_per_image=96,
    )


def demo() -> FasterRCNN:
    """The trained demo model, in evaluation mode. `frcnn.training.demo` made its weights."""
    model = untrained_demo()
    model.load_state_dict(torch.load(WEIGHTS, weights_only=True))
    return model.eval()
