"""The second stage: from proposals to a fixed number of detections, and their heads' maps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.contract import INVALID, OVERFLOWED
from frcnn.core.spec import ModelSpec
from frcnn.models.boxes import BoxCoder, clip_boxes, has_sides
from frcnn.models.design import Layers, MapKind
from frcnn.models.final_nms import Chosen, ExactFinalNms
from frcnn.models.roi_align import RoIAlign
from frcnn.models.rows import Rows
from frcnn.models.rpn import Proposals

MIN_SIDE = 1e-2


class Found(NamedTuple):
    """Detections, best first. Rows from `count` on are zero."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    count_: Tensor
    unsettled: Tensor
    overflowed: Tensor


def flat_boxes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The (N, R, 4) boxes as one list, and the image that each is in."""
    batch, count, _ = boxes.shape
    image = torch.arange(batch, device=boxes.device)[:, None].expand(batch, count)
    return boxes.flatten(0, 1), image.flatten()


class RoIHeads(nn.Module):
    def __init__(
        self,
        layers: Layers,
        pool: RoIAlign,
        map_pools: Mapping[MapKind, RoIAlign],
        coder: BoxCoder,
        spec: ModelSpec,
    ) -> None:
        super().__init__()
        self.pool = pool
        self.box_head = layers.box_head
        self.box_predictor = layers.box_predictor
        self.mask_head = layers.mask_head
        self.mask_predictor = layers.mask_predictor
        self.keypoint_head = layers.keypoint_head
        self.keypoint_predictor = layers.keypoint_predictor
        self.map_pools = nn.ModuleDict(map_pools)  # type: ignore[arg-type]
        self.rows = Rows()
        self.coder = coder
        self.nms: nn.Module = ExactFinalNms(spec.detections)
        self.channels_last = False
        """Whether `box_head` takes (RoIs, height, width, F), as the pool gives them."""

    def forward(
        self, features: Sequence[Tensor], grids: Tensor, proposals: Proposals
    ) -> tuple[Tensor, Tensor]:
        """Class logits (N, R, C + 1) and deltas (N, R, C + 1, 4)."""
        shape = proposals.valid.shape
        logits, deltas = self.classify(features, grids, *flat_boxes(proposals.boxes))
        return logits.unflatten(0, shape), deltas.unflatten(0, shape)

    def classify(
        self, features: Sequence[Tensor], grids: Tensor, boxes: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Float32 logits (V, C + 1) and deltas (V, C + 1, 4) for V boxes and their images."""
        pooled = self.pool(features, grids, boxes, image)
        if not self.channels_last:
            pooled = pooled.permute(0, 3, 1, 2).contiguous()
        logits, deltas = self.box_predictor(self.box_head(pooled))
        return logits.float().flatten(1), deltas.float().reshape(-1, logits.shape[1], 4)

    def candidates(
        self, logits: Tensor, deltas: Tensor, proposals: Proposals, sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A box (N, R, C, 4) and a score (N, R, C) for each proposal and class, or INVALID."""
        scores = logits.softmax(-1)[..., 1:]
        boxes = clip_boxes(self.coder.decode(deltas[:, :, 1:], proposals.boxes[:, :, None]), sizes)
        valid = proposals.valid.unsqueeze(-1) & has_sides(boxes, MIN_SIDE)
        is_number = scores < OVERFLOWED
        return boxes, torch.where(is_number, torch.where(valid, scores, INVALID), OVERFLOWED)

    def select(self, boxes: Tensor, scores: Tensor) -> Found:
        """NMS within each class, and then the best of all."""
        chosen: Chosen = self.nms(boxes, scores)
        valid = (chosen.scores > INVALID).int()
        return Found(
            chosen.boxes * valid.unsqueeze(-1).float(),
            chosen.scores.relu(),
            chosen.labels * valid,
            valid.sum(1, keepdim=True).int(),
            chosen.unsettled,
            chosen.scores[:, :1] == OVERFLOWED,
        )

    def maps(self, features: Sequence[Tensor], grids: Tensor, found: Found) -> dict[str, Tensor]:
        """Each head's maps for the detections, under its output's name."""
        if not self.map_pools:
            return {}
        (boxes, image), labels = flat_boxes(found.boxes), found.labels.flatten()
        valid = found.labels > 0

        def masks(rows: Tensor) -> Tensor:
            logits = self.map_logits("mask", features, grids, boxes[rows], image[rows])
            return own_channel(logits, labels.index_select(0, rows)).float().sigmoid()

        def keypoints(rows: Tensor) -> Tensor:
            return self.map_logits("keypoint", features, grids, boxes[rows], image[rows]).float()

        heads = {"mask": ("masks", masks), "keypoint": ("keypoint_maps", keypoints)}
        return {heads[kind][0]: self.rows(valid, heads[kind][1]) for kind in self.map_pools}

    def map_logits(
        self, kind: MapKind, features: Sequence[Tensor], grids: Tensor, boxes: Tensor, image: Tensor
    ) -> Tensor:
        """For V boxes, a map for each class and the background, or for each keypoint."""
        pooled = self.map_pools[kind](features, grids, boxes, image).permute(0, 3, 1, 2)
        return self.run_head(kind, pooled)

    def run_head(self, kind: MapKind, pooled: Tensor) -> Tensor:
        head, predictor = (self.get_submodule(f"{kind}_{part}") for part in ("head", "predictor"))
        logits: Tensor = predictor(head(pooled))
        return logits


def own_channel(logits: Tensor, labels: Tensor) -> Tensor:
    """From (V, C + 1, height, width), each row's map for its label."""
    count, channels = logits.shape[:2]
    first = torch.arange(count, device=labels.device) * channels
    return logits.flatten(0, 1).index_select(0, first + labels)
