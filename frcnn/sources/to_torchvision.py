"""Puts torchvision's own code around our model's layers, to compare with."""

from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN as TorchvisionFasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from frcnn.models.design import PoolRule
from frcnn.models.faster_rcnn import FasterRCNN, named_maps


def to_torchvision(model: FasterRCNN) -> GeneralizedRCNN:
    """It shares `model`'s layers, and is in evaluation mode."""
    design, settings, transform = model.design, model.design.settings, model.spec.transform
    anchors = AnchorGenerator()
    anchors.cell_anchors = list(model.rpn.anchors.cell_anchors)
    anchors.sizes = anchors.aspect_ratios = [()] * model.spec.levels  # It only counts these.
    theirs = TorchvisionFasterRCNN(
        _WithoutFinest(model.backbone, settings.drop_levels or 0),
        min_size=settings.min_size,
        max_size=settings.max_size,
        image_mean=settings.image_mean,
        image_std=settings.image_std,
        size_divisible=transform.size_divisible,
        fixed_size=design.fixed_size and design.fixed_size[::-1],
        rpn_anchor_generator=anchors,
        rpn_head=model.rpn.head,
        rpn_pre_nms_top_n_test=settings.level_proposals,
        rpn_post_nms_top_n_test=settings.proposals,
        rpn_nms_thresh=settings.rpn_nms_threshold,
        rpn_score_thresh=settings.rpn_score_threshold,
        box_roi_pool=_pool(design.pool_rule()),
        box_head=model.roi_heads.box_head,
        box_predictor=model.roi_heads.box_predictor,
        box_score_thresh=settings.score_threshold,
        box_nms_thresh=settings.nms_threshold,
        box_detections_per_img=settings.max_detections,
    )
    for kind in model.layers.map_kinds:
        setattr(theirs.roi_heads, f"{kind}_roi_pool", _pool(design.pool_rule(kind)))
        for name in (f"{kind}_head", f"{kind}_predictor"):
            setattr(theirs.roi_heads, name, model.layers.present()[name])
    theirs.rpn.min_size = model.rpn.min_side
    for stage, coder in ((theirs.rpn, model.rpn.coder), (theirs.roi_heads, model.roi_heads.coder)):
        stage.box_coder.weights = coder.weights
        stage.box_coder.bbox_xform_clip = coder.max_log_growth
    if transform.min_size is None:
        theirs.transform.__class__ = _UnresizedTransform
    return theirs.eval()


def _pool(rule: PoolRule) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(
        list(rule.maps),
        rule.size,
        rule.sampling_ratio,
        canonical_scale=rule.canonical_scale,
        canonical_level=rule.canonical_level,
    )


class _WithoutFinest(nn.Module):
    out_channels = 0  # torchvision asks for this, and needs it only to make heads of its own.

    def __init__(self, backbone: nn.Module, count: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.count = count

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return dict(list(named_maps(self.backbone, images).items())[self.count :])


class _UnresizedTransform(GeneralizedRCNNTransform):  # type: ignore[misc]
    def resize(self, image: Tensor, target: object = None) -> tuple[Tensor, object]:
        return image, target
