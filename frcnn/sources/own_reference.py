"""Our own PyTorch model as the reference, for a framework that is not installed.

That checks all that an export does to the model. It cannot show that the model is the framework's.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from frcnn.core.contract import INVALID, Status
from frcnn.core.detections import Detections
from frcnn.core.spec import Size
from frcnn.media.images import ImageLike
from frcnn.models.anchors import measure
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.roi_heads import Classified
from frcnn.runtime.detector import Detector
from frcnn.sources.reference import Stage, classified_rows
from frcnn.sources.torch_detector import torch_detector


class OwnReference:
    def __init__(self, model: FasterRCNN) -> None:
        self._model = model

    @cached_property
    def _detector(self) -> Detector:
        return torch_detector(self._model, device="cpu")

    def predict(self, image: ImageLike) -> Detections:
        return self._detector.predict(image)

    def takes(self, padded: Size) -> bool:
        return True  # A ResNet takes any.

    def stages(self, image: Tensor, size: Size, ours: dict[str, Tensor]) -> Iterator[Stage]:
        model, sizes = self._model, torch.tensor([size])
        features = model.features(image[None])
        grids, (logits, deltas) = measure(features), model.rpn(features)
        yield Stage(
            "objectness scores", ours["objectness"], torch.cat(logits, 1)[0], is_learned=True
        )
        yield Stage(
            "proposal offsets", ours["rpn_deltas"], torch.cat(deltas, 1)[0], is_learned=True
        )

        counts = [level.shape[1] for level in logits]
        logits, deltas = (ours[x][None].split(counts, 1) for x in ("objectness", "rpn_deltas"))
        boxes, scores = model.rpn.candidates(
            logits, deltas, grids, measure([image[None]]), sizes, model.spec.level_top_n
        )
        # Logits this near to zero all score exactly a half, so any order will do.
        ranked = (scores[0] > INVALID) & (scores[0] != 0.5)
        yield Stage("decoded anchors", ours["rpn_boxes"][ranked], boxes[0][ranked])
        yield from self._box_stages(features, sizes, ours)

    def _box_stages(
        self, features: list[Tensor], sizes: Tensor, ours: dict[str, Tensor]
    ) -> Iterator[Stage]:
        heads, real = self._model.roi_heads, classified_rows(ours)
        inputs, image = (
            (features, measure(features)),
            torch.zeros(int(real.sum()), dtype=torch.int64),
        )
        by_stage = enumerate(ours["rois"][real].unbind(1))
        logits, deltas = zip(
            *(heads.run_stage(i, *inputs, x, image) for i, x in by_stage), strict=True
        )
        yield Stage(
            "class scores", ours["class_logits"][real], heads.together(logits), is_learned=True
        )
        yield Stage("box offsets", ours["box_deltas"][real], deltas[-1], is_learned=True)

        given = Classified(*(ours[name][None] for name in ("class_logits", "box_deltas", "rois")))
        boxes, scores = heads.candidates(given, real[None], sizes)
        valid = (ours["candidate_scores"] >= 0) & (scores[0] >= 0)
        yield Stage("decoded boxes", ours["candidate_boxes"][valid], boxes[0][valid])
        yield Stage("probabilities", ours["candidate_scores"][valid], scores[0][valid])
        if not ours["status"] & Status.DETECTIONS_UNSETTLED.value:
            boxes, scores = ours["candidate_boxes"][None], ours["candidate_scores"][None]
            passed = scores > self._model.spec.detections.score_threshold
            found = heads.select(boxes, torch.where(passed, scores, INVALID))
            yield Stage("final scores", ours["scores"], found.scores[0])

    def map_stages(self, image: Tensor, size: Size, ours: dict[str, Tensor]) -> Iterator[Stage]:
        features = self._model.features(image[None])
        given = (ours["boxes"][None], ours["labels"][None])
        for name, maps in self._model.roi_heads.maps(features, measure(features), *given).items():
            yield Stage(name.replace("_", " "), ours[name], maps[0], is_learned=True)
