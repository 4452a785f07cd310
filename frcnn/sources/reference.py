"""Runs torchvision's own code, to give the answers that an export must give."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import maskrcnn_inference
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import batched_nms, clip_boxes_to_image

from frcnn.core.contract import Status
from frcnn.core.detections import Detections
from frcnn.core.masks import Masks
from frcnn.core.spec import ModelSpec, Size
from frcnn.media.images import Frame, ImageLike, load_frame
from frcnn.models.faster_rcnn import named_maps


def to_tensor(frame: Frame) -> Tensor:
    """The (channels, height, width) floats from 0 to 1 that torchvision takes."""
    pixels = frame.host_pixels().transpose(2, 0, 1)[list(frame.bands)]
    return torch.from_numpy(np.ascontiguousarray(pixels, np.float32)).div_(frame.white)


class Stage(NamedTuple):
    """One step's output. Only that of a learned layer depends on the precision."""

    name: str
    found: Tensor
    expected: Tensor
    is_learned: bool = False


class Reference(Protocol):
    """What an export is compared with."""

    def predict(self, image: ImageLike) -> Detections: ...

    def takes(self, padded: Size) -> bool:
        """Whether the backbone runs at all on an input of this size."""

    def stages(self, image: Tensor, size: Size, ours: dict[str, Tensor]) -> Iterator[Stage]:
        """Each of `ours`, a graph's raw outputs for the padded `image`, beside what it should be.

        Each stage gets the graph's own results from the stage before. A tie that breaks the other
        way then costs nothing, and the comparison has force even on an image with no detection.
        """

    def map_stages(self, image: Tensor, size: Size, ours: dict[str, Tensor]) -> Iterator[Stage]:
        """Likewise the heads' maps, for the `boxes` and `labels` in `ours`."""


def classified_rows(ours: dict[str, Tensor]) -> Tensor:
    """A graph for the CPU skips the proposals that are padding."""
    return ours["class_logits"].ne(0).any(1) | (ours["candidate_scores"] >= 0).any(1)


class TorchvisionReference:
    """A torchvision model on the CPU, in fp32, on one image at a time."""

    def __init__(self, model: GeneralizedRCNN, spec: ModelSpec) -> None:
        self._model, self.spec = model, spec

    @cached_property
    def model(self) -> GeneralizedRCNN:
        # The first image fixes the scales of the maps for good, so it must be an ordinary one.
        transform = self.spec.transform
        with torch.no_grad():
            self._model([torch.zeros(transform.channels, *transform.photo_size())])
        return self._model

    @torch.no_grad()
    def predict(self, image: ImageLike) -> Detections:
        frame = load_frame(image, self.spec.transform.channels)
        self.spec.transform.resized(frame.size)  # A clear error, where torchvision would crash.
        found = self.model([to_tensor(frame)])[0]
        boxes, scores, labels = (found[key].numpy() for key in ("boxes", "scores", "labels"))
        masks = keypoints = None
        if "masks" in found:
            masks = Masks.from_bitmaps((x[0].numpy() > 0.5 for x in found["masks"]), frame.size)
        if "keypoints" in found:
            keypoints = np.dstack([found["keypoints"][..., :2], found["keypoints_scores"]])
        names = self.spec.class_names
        return Detections(boxes, scores, labels, frame.size, names, masks, keypoints)

    def takes(self, padded: Size) -> bool:
        try:
            self.model.backbone(torch.zeros(1, self.spec.transform.channels, *padded))
        except RuntimeError:
            return False
        return True

    def stages(self, image: Tensor, size: Size, ours: dict[str, Tensor]) -> Iterator[Stage]:
        rpn, heads, images = self.model.rpn, self.model.roi_heads, ImageList(image[None], [size])
        maps = named_maps(self.model.backbone, images.tensors)
        by_level = rpn.head(list(maps.values()))
        objectness, deltas = concat_box_prediction_layers(*by_level)
        yield Stage("objectness scores", ours["objectness"], objectness.flatten(), is_learned=True)
        yield Stage("proposal offsets", ours["rpn_deltas"], deltas, is_learned=True)

        anchors = rpn.anchor_generator(images, list(maps.values()))
        decoded = clip_boxes_to_image(rpn.box_coder.decode(ours["rpn_deltas"], anchors)[:, 0], size)
        counts = [level.numel() for level in by_level[0]]
        levels = zip(decoded.split(counts), ours["objectness"].split(counts), strict=True)
        for (boxes, logits), found in zip(levels, ours["rpn_boxes"], strict=True):
            best = logits.argsort(descending=True, stable=True)[: self.spec.level_top_n]
            # Logits nearer to zero than this all score exactly a half, so any order will do.
            ranked = logits[best].abs() > 1e-8
            yield Stage("decoded anchors", found[: len(best)][ranked], boxes[best][ranked])

        pooled = heads.box_roi_pool(maps, [ours["rois"][:, 0]], [size])
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        real = classified_rows(ours)
        yield Stage(
            "class scores", ours["class_logits"][real], logits.flatten(1)[real], is_learned=True
        )
        yield Stage(
            "box offsets",
            ours["box_deltas"].flatten(1)[real],
            deltas.flatten(1)[real],
            is_learned=True,
        )

        valid = (ours["candidate_scores"] >= 0).nonzero(as_tuple=True)
        boxes, scores = ours["candidate_boxes"][valid], ours["candidate_scores"][valid]
        decoded = heads.box_coder.decode(ours["box_deltas"].flatten(1), [ours["rois"][:, 0]])
        yield Stage("decoded boxes", boxes, clip_boxes_to_image(decoded[:, 1:], size)[valid])
        yield Stage("probabilities", scores, ours["class_logits"].softmax(-1)[:, 1:][valid])
        if not ours["status"] & Status.DETECTIONS_UNSETTLED.value:
            # In double precision, which torchvision's shifting of each class's boxes does not blur.
            passed = scores > heads.score_thresh
            boxes, scores, labels = boxes[passed], scores[passed], valid[1][passed]
            kept = batched_nms(boxes.double(), scores.double(), labels, heads.nms_thresh)
            expected = scores[kept[: self.spec.detections.top_n]]
            yield Stage("final scores", ours["scores"][: int(ours["count"])], expected)

    def map_stages(self, image: Tensor, size: Size, ours: dict[str, Tensor]) -> Iterator[Stage]:
        heads, maps = self.model.roi_heads, named_maps(self.model.backbone, image[None])
        boxes, labels = ([ours[name][ours["labels"] > 0]] for name in ("boxes", "labels"))
        count = len(boxes[0])
        if heads.has_mask():
            logits = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(maps, boxes, [size])))
            expected = maskrcnn_inference(logits, labels)[0][:, 0]
            yield Stage("masks", ours["masks"][:count], expected, is_learned=True)
        if heads.has_keypoint():
            pooled = heads.keypoint_roi_pool(maps, boxes, [size])
            expected = heads.keypoint_predictor(heads.keypoint_head(pooled))
            yield Stage("keypoint maps", ours["keypoint_maps"][:count], expected, is_learned=True)
