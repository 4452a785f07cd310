"""Small torchvision models, with random weights that still give varied, finite scores."""

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from frcnn.datasets.scenes import made_up_image
from frcnn.export.stages import Export, to_onnx
from frcnn.sources.source import from_torchvision


def enliven(model, channels=3):
    """Fit the batch norms to real pixels, and scale the last layers so that scores spread out."""
    images = [
        torch.tensor(made_up_image(i, (120, 160), channels)).permute(2, 0, 1) / 255
        for i in range(4)
    ]
    residual_ends = {
        f"{name}.block.{len(module.block) - 1}.1"
        for name, module in model.named_modules()
        if getattr(module, "use_res_connect", False) and hasattr(module, "block")
    }
    model.eval()
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = None
            # Without this a deep random network is chaotic, which no trained one is.
            if name.endswith("bn3") or name in residual_ends:
                nn.init.constant_(module.weight, 0.1)
    head, predictor = model.rpn.head, model.roi_heads.box_predictor
    spreads = {
        head.cls_logits: 1,
        head.bbox_pred: 0.1,
        predictor.cls_score: 2,
        predictor.bbox_pred: 0.5,
    }
    if model.roi_heads.has_mask():
        spreads[model.roi_heads.mask_predictor.mask_fcn_logits] = 3
    if model.roi_heads.has_keypoint():
        spreads[model.roi_heads.keypoint_predictor.kps_score_lowres] = 3

    def rescale(layer, inputs, output):
        gain = spreads[layer] / output.std()
        layer.weight *= gain
        layer.bias *= gain
        hooks[layer].remove()
        return output * gain

    hooks = {layer: layer.register_forward_hook(rescale) for layer in spreads}
    with torch.no_grad():
        model(images)
    return model.eval()


def one_map_backbone(channels=3, width=16):
    layers = [Conv2dNormActivation(i, width, stride=2) for i in (channels, width, width)]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = width
    return backbone


def tiny(backbone=None, *, channels=3, classes=2, sizes=((16, 32),), ratios=(0.5, 1, 2), **options):
    torch.manual_seed(0)
    backbone = backbone or one_map_backbone(channels)
    pool = options.pop("pool", None) or MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    settings = {
        "min_size": 96,
        "max_size": 160,
        "rpn_pre_nms_top_n_test": 200,
        "rpn_post_nms_top_n_test": 60,
        "image_mean": [0.4] * channels,
        "image_std": [0.25] * channels,
    }
    model = FasterRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator(sizes, (ratios,) * len(sizes)),
        box_roi_pool=pool,
        box_head=TwoMLPHead(backbone.out_channels * pool.output_size[0] * pool.output_size[1], 32),
        box_predictor=FastRCNNPredictor(32, classes + 1),
        **settings | options,
    )
    return enliven(model, channels)


def stock(name, **options):
    from torchvision.models import get_model

    torch.manual_seed(0)
    return enliven(get_model(name, weights=None, weights_backbone=None, num_classes=4, **options))


def reference_of(model):
    """`model` itself, unmodified, behind `predict`."""
    return from_torchvision(model).reference


def ours_of(model, **overrides):
    return from_torchvision(model, None, overrides).model


def floats_of(model, **options):
    """The unchecked graph, before any int8."""
    return to_onnx(Export(source=from_torchvision(model), **options))
