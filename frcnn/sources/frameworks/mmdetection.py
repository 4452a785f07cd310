"""The checkpoints of MMDetection 2 and 3, which hold their config and their class names."""

from pathlib import Path
from typing import Any

from frcnn.core.errors import FrcnnError
from frcnn.sources.checkpoints import Checkpoint, Weights
from frcnn.sources.frameworks.mmdetection_config import describe
from frcnn.sources.frameworks.python_text import read_assignments
from frcnn.sources.frameworks.section import Section, read_config_text
from frcnn.sources.frameworks.tensors import Renames, convert

OWN_PREFIXES = ("rpn_head.", "roi_head.", "neck.lateral_convs.")
_RENAMES: Renames = (
    (r"^(ema_|data_preprocessor\.)", "unused."),
    (r"^backbone\.", "backbone.body."),
    (r"^neck\.lateral_convs\.", "backbone.fpn.inner_blocks."),
    (r"^neck\.fpn_convs\.", "backbone.fpn.layer_blocks."),
    (r"^rpn_head\.rpn_conv\.(?:(\d)\.conv\.)?", lambda x: f"rpn.head.conv.{x[1] or 0}.0."),
    (r"^rpn_head\.rpn_cls\.", "rpn.head.cls_logits."),
    (r"^rpn_head\.rpn_reg\.", "rpn.head.bbox_pred."),
    (r"^roi_head\.b?(box|mask)_head\.(?:(\d)\.)?", lambda x: f"{x[1]}.{x[2] or 0}."),
    (r"(?<=\.\d)\.conv\.(?=weight|bias)", ".0."),
    (r"(?<=\.\d)\.bn\.", ".1."),
    (r"\.(shared_)?convs\.", ".conv."),
    (r"\.shared_fcs\.", ".fc."),
    (r"\.fc_cls\.", ".cls_score."),
    (r"\.fc_reg\.", ".bbox_pred."),
    (r"\.upsample\.", ".conv5_mask."),
    (r"\.conv_logits\.", ".mask_fcn_logits."),
)


def read(
    path: Path, content: dict[Any, Any], weights: Weights, config: Path | None, boxes_only: bool
) -> Checkpoint:
    meta = _dict(content.get("meta"))
    text = read_config_text(config) if config else meta.get("cfg") or meta.get("config")
    if not isinstance(text, str):
        raise FrcnnError(
            f"{path} is from MMDetection, and has no config inside. Give --config the .py file "
            f"that training wrote in its work_dir. Or write one where MMDetection is installed:\n"
            f'  Config.fromfile("your_config.py").dump("config.py")'
        )
    origin = str(config or f"the config in {path}")
    described = describe(
        Section([read_assignments(text, origin)], origin), origin, boxes_only=boxes_only
    )
    return convert(path, "MMDetection", weights, _RENAMES, described, _class_names(meta))


def _class_names(meta: dict[Any, Any]) -> tuple[str, ...] | None:
    dataset = _dict(meta.get("dataset_meta"))
    names = dataset.get("classes") or dataset.get("CLASSES") or meta.get("CLASSES")
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return tuple(names)
    return (names,) if isinstance(names, str) else None  # From ("cat"), which lacks its comma.


def _dict(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
