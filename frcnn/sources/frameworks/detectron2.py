"""detectron2's checkpoints: `.pth` files from training, and the model zoo's `.pkl` files."""

from pathlib import Path
from typing import Any

import torch
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from frcnn.core.errors import FrcnnError
from frcnn.sources.checkpoints import Checkpoint, Weights
from frcnn.sources.frameworks.detectron2_config import describe, read_config
from frcnn.sources.frameworks.tensors import Renames, convert

OWN_PREFIXES = ("proposal_generator.", "backbone.bottom_up.", "backbone.stem.conv1.norm.")
_RENAMES: Renames = (
    (r"^(pixel_(mean|std)|.*anchor_generator\.|roi_heads\.keypoint_head\.)", "unused."),
    (r"^backbone\.bottom_up\.stem\.", "backbone.body."),
    (r"^backbone\.bottom_up\.res(\d)", lambda x: f"backbone.body.layer{int(x[1]) - 1}"),
    (r"^(backbone\.body\..*)conv(\d)\.norm\.", r"\1bn\2."),
    (r"\.shortcut\.", ".downsample.0."),
    (r"^backbone\.fpn_lateral(\d)", lambda x: f"backbone.fpn.inner_blocks.{int(x[1]) - 2}.0"),
    (r"^backbone\.fpn_output(\d)", lambda x: f"backbone.fpn.layer_blocks.{int(x[1]) - 2}.0"),
    (r"^proposal_generator\.rpn_head\.", "rpn.head."),
    (r"^rpn\.head\.conv\.(?:conv(\d)\.)?", lambda x: f"rpn.head.conv.{x[1] or 0}.0."),
    (r"\.objectness_logits\.", ".cls_logits."),
    (r"\.anchor_deltas\.", ".bbox_pred."),
    (r"^roi_heads\.(box|mask)_(?:head|predictor)\.(?:(\d)\.)?", lambda x: f"{x[1]}.{x[2] or 0}."),
    (r"^(box\.\d)\.fc(\d)", lambda x: f"{x[1]}.fc.{int(x[2]) - 1}"),
    (r"^(\w+\.\d)\.(?:conv|mask_fcn)(\d+)", lambda x: f"{x[1]}.conv.{int(x[2]) - 1}.0"),
    (r"^mask\.0\.deconv\.", "mask.0.conv5_mask."),
    (r"^mask\.0\.predictor\.", "mask.0.mask_fcn_logits."),
    (r"\.0\.norm\.", ".1."),
)


def read(
    path: Path, content: dict[Any, Any], weights: Weights, config: Path | None, boxes_only: bool
) -> Checkpoint:
    config, is_named = config or path.with_name("config.yaml"), config is not None
    if not (is_named or config.exists()):
        raise FrcnnError(
            f"{path} is from detectron2, and needs its config, but there is no config.yaml beside "
            f"it. Name one with --config: for a model from the zoo, its file in detectron2's "
            f"configs folder. Or write one where the model was trained, once cfg is set up:\n"
            f'  open("config.yaml", "w").write(cfg.dump())'
        )
    settings = read_config(config)
    described = describe(settings, str(config), boxes_only=boxes_only)
    is_coco = settings.section("DATASETS").get("TRAIN", Any, ()) in (
        ["coco_2017_train"],
        ("coco_2017_train",),
    )
    names = _coco_names() if is_coco else None
    return convert(path, "detectron2", _with_statistics(weights), _RENAMES, described, names)


def _with_statistics(weights: Weights) -> Weights:
    """Batch norms that came from Caffe2 have none, and detectron2 takes them to change nothing."""
    missing = {}
    for name, scale in weights.items():
        if name.endswith(".norm.weight"):
            missing[name.removesuffix("weight") + "running_mean"] = torch.zeros_like(scale)
            missing[name.removesuffix("weight") + "running_var"] = torch.ones_like(scale)
    return missing | weights


def _coco_names() -> tuple[str, ...]:
    with_gaps = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return tuple(name for name in with_gaps[1:] if name != "N/A")
