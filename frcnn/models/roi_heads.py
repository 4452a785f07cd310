"""The second stage: from proposals to a fixed number of detections, and their heads' maps."""

import functools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.contract import INVALID, OVERFLOWED
from frcnn.core.spec import ModelSpec
from frcnn.models.boxes import BoxCoder, clip_boxes, has_sides, take_boxes
from frcnn.models.conventions import Conventions, more_than
from frcnn.models.design import Layers, MapKind
from frcnn.models.final_nms import Chosen, ExactFinalNms
from frcnn.models.ranking import Ranking
from frcnn.models.roi_align import RoIAlign
from frcnn.models.rows import Rows
from frcnn.models.rpn import Proposals


class Classified(NamedTuple):
    """The box head's answer for V RoIs, or for (N, R) of them."""

    logits: Tensor
    """(V, C + 1). For a cascade, its stages' together."""
    deltas: Tensor
    """(V, C + 1, 4), from the last of `rois`."""
    rois: Tensor
    """(V, stages, 4): what each stage pooled."""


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
        conventions: Conventions,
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
        self.box_stages = layers.box_stages
        self.mask_stages = layers.mask_stages
        self.conventions = conventions
        self.rank = Ranking()
        self.nms: nn.Module = ExactFinalNms(spec.detections)
        self.channels_last = False
        """Whether `box_head` takes (RoIs, height, width, F), as the pool gives them."""

    @property
    def coder(self) -> BoxCoder:
        """That of the last stage."""
        return self.conventions.box_coders[-1]

    def pools(self) -> list[RoIAlign]:
        return [module for module in self.modules() if isinstance(module, RoIAlign)]

    def stages(self, kind: Literal["box"] | MapKind) -> list[tuple[nn.Module, nn.Module]]:
        """The head and the predictor of each."""
        earlier = getattr(self, f"{kind}_stages", None) or ()
        last = self.get_submodule(f"{kind}_head"), self.get_submodule(f"{kind}_predictor")
        return [*((stage.head, stage.predictor) for stage in earlier), last]

    def forward(
        self, features: Sequence[Tensor], grids: Tensor, proposals: Proposals, sizes: Tensor
    ) -> Classified:
        flat = self.classify(features, grids, *flat_boxes(proposals.boxes), sizes)
        return Classified(*(x.unflatten(0, proposals.valid.shape) for x in flat))

    def classify(
        self, features: Sequence[Tensor], grids: Tensor, boxes: Tensor, image: Tensor, sizes: Tensor
    ) -> Classified:
        """For V boxes and their images. Each stage of a cascade moves the boxes for the next."""
        rois, each_logits = [boxes], []
        for number, coder in enumerate(self.conventions.box_coders):
            logits, deltas = self.run_stage(number, features, grids, rois[-1], image)
            each_logits.append(logits)
            if number + 1 < len(self.conventions.box_coders):
                best = own_channel(deltas, logits[:, 1:].argmax(1) + 1)
                moved = coder.decode(best, rois[-1])[:, None, None]
                rois.append(clip_boxes(moved, sizes.index_select(0, image)).flatten(1))
        return Classified(self.together(each_logits), deltas, torch.stack(rois, 1))

    def run_stage(
        self, number: int, features: Sequence[Tensor], grids: Tensor, boxes: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Float32 logits (V, C + 1) and deltas (V, C + 1, 4)."""
        pooled = self.pool(features, grids, boxes, image)
        if not self.channels_last:
            pooled = pooled.permute(0, 3, 1, 2).contiguous()
        head, predictor = self.stages("box")[number]
        logits, deltas = predictor(head(pooled))
        return logits.float().flatten(1), deltas.float().reshape(-1, logits.shape[1], 4)

    def together(self, logits: Sequence[Tensor]) -> Tensor:
        """The logits whose softmax is the stages' joint score."""
        if len(logits) == 1:
            return logits[0]
        if self.conventions.cascade_averages == "logits":
            return _mean(logits)
        return (_mean([x.softmax(-1) for x in logits]) + 1e-30).log()

    def has_too_many_thin(self, grids: Tensor, classified: Classified) -> Tensor | None:
        """(N, 1), or None if the pool has room for any number."""
        if self.pool.room is None:
            return None
        counts = (self.pool.count_thin(grids, *flat_boxes(x)) for x in classified.rois.unbind(2))
        return functools.reduce(torch.maximum, counts) > self.pool.room.thin

    def candidates(
        self, classified: Classified, is_real: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A box (N, R, C, 4) and a score (N, R, C) for each proposal and class, or INVALID."""
        logits, deltas, rois = classified
        scores = logits.softmax(-1)[..., 1:]
        boxes = clip_boxes(self.coder.decode(deltas[:, :, 1:], rois[:, :, -1:]), sizes)
        valid = is_real.unsqueeze(-1) & has_sides(boxes, self.conventions.detection_min_side)
        is_number = scores < OVERFLOWED
        return boxes, torch.where(is_number, torch.where(valid, scores, INVALID), OVERFLOWED)

    def select(self, boxes: Tensor, scores: Tensor) -> Found:
        """NMS within each class, and then the best of all."""
        chosen: Chosen = self.nms(boxes, scores)
        overflowed = chosen.scores[:, :1] == OVERFLOWED
        if self.conventions.drops_empty_detections:
            chosen = self._without_empty(chosen)
        valid = (chosen.scores > INVALID).int()
        return Found(
            chosen.boxes * valid.unsqueeze(-1).float(),
            chosen.scores.relu(),
            chosen.labels * valid,
            valid.sum(1, keepdim=True).int(),
            chosen.unsettled,
            overflowed,
        )

    def _without_empty(self, chosen: Chosen) -> Chosen:
        scores = torch.where(has_sides(chosen.boxes, more_than(0)), chosen.scores, INVALID)
        scores, order = self.rank(scores, scores.shape[1])
        boxes, labels = take_boxes(chosen.boxes, order), chosen.labels.gather(1, order)
        return Chosen(boxes, scores, labels, chosen.unsettled)

    def maps(
        self, features: Sequence[Tensor], grids: Tensor, boxes: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Each head's maps for the (N, D) detections, under its output's name."""
        if not self.map_pools:
            return {}
        valid, (boxes, image), labels = labels > 0, flat_boxes(boxes), labels.flatten()

        def masks(rows: Tensor) -> Tensor:
            own = labels.index_select(0, rows)
            each = self.map_logits("mask", features, grids, boxes[rows], image[rows])
            return _mean([own_channel(logits, own).float().sigmoid() for logits in each])

        def keypoints(rows: Tensor) -> Tensor:
            return self.map_logits("keypoint", features, grids, boxes[rows], image[rows])[0].float()

        heads = {"mask": ("masks", masks), "keypoint": ("keypoint_maps", keypoints)}
        return {heads[kind][0]: self.rows(valid, heads[kind][1]) for kind in self.map_pools}

    def map_logits(
        self, kind: MapKind, features: Sequence[Tensor], grids: Tensor, boxes: Tensor, image: Tensor
    ) -> list[Tensor]:
        """For each stage and V boxes, a map for each class and the background, or each keypoint."""
        pooled = self.map_pools[kind](features, grids, boxes, image).permute(0, 3, 1, 2)
        return [predictor(head(pooled)) for head, predictor in self.stages(kind)]


def _mean(values: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, values) / len(values) if len(values) > 1 else values[0]


def own_channel(logits: Tensor, labels: Tensor) -> Tensor:
    """From (V, C + 1, ...), each row's values for its label."""
    count, channels = logits.shape[:2]
    first = torch.arange(count, device=labels.device) * channels
    return logits.flatten(0, 1).index_select(0, first + labels)
