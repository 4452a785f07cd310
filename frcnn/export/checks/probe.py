"""A small image and a model's raw answers to it, stored so that an engine can be checked later.

The image is made up: nothing of the user's data goes into an exported file.
"""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from frcnn.core.boxes import Floats, box_iou
from frcnn.core.errors import FrcnnError
from frcnn.core.records import dump_record, load_record
from frcnn.core.spec import ModelSpec, Size
from frcnn.datasets.scenes import made_up_image
from frcnn.media.images import load_frame
from frcnn.runtime.backends.base import Backend
from frcnn.runtime.finish_nms import run_until_settled

PROBE_KEY = "frcnn.probe"
_SAMPLES = 32
_SCORE_TOLERANCE = {"fp32": 0.005, "fp16": 0.05, "int8": 0.2}
_MIN_IOU = {"fp32": 0.98, "fp16": 0.85, "int8": 0.5}

Rows = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Answers:
    """The best few boxes of each stage, as (x1, y1, x2, y2, score) rows, at one image size.

    A standalone graph shows only its detections, which stand in for the candidates.
    """

    image_size: Size
    proposals: Rows
    candidates: Rows


@dataclass(frozen=True)
class Probe:
    """`png` is in base64. It is enlarged to each of the answers' sizes."""

    png: str
    answers: tuple[Answers, ...]

    def to_json(self) -> str:
        return dump_record(self)

    @classmethod
    def from_json(cls, text: str, source: object) -> "Probe":
        return load_record(cls, text, f"The probe in {source}")


def make_probe(backend: Backend) -> Probe:
    """Answers for the export's camera, or else for the two shapes that most cameras have."""
    spec = backend.spec
    file = io.BytesIO()
    Image.fromarray(made_up_image(0, (72, 96), spec.transform.channels).squeeze()).save(file, "PNG")
    png = base64.b64encode(file.getvalue()).decode()
    height, width = spec.transform.photo_size()
    sizes = [spec.image_size] if spec.image_size else [(height, width), (width * 9 // 16, width)]
    return Probe(png, tuple(Answers(size, *map(_best, _run(backend, png, size))) for size in sizes))


def check_probe(backend: Backend, probe: Probe) -> bool:
    """Raise if `backend` answers differently. False means that there was nothing to compare.

    Rounding may break a tie and swap some boxes for their neighbours, so half must be found.
    """
    spec = backend.spec
    usable = [
        answers
        for answers in probe.answers
        if (answers.proposals or answers.candidates) and _takes(spec, answers.image_size)
    ]
    for answers in usable:
        stages = {"proposals": answers.proposals, "scored boxes": answers.candidates}
        results = _run(backend, probe.png, answers.image_size)
        for (name, rows), found in zip(stages.items(), results, strict=True):
            stored = np.array(rows, np.float32).reshape(-1, 5)
            near = box_iou(stored[:, :4], found[:, :4]) >= _MIN_IOU[spec.precision]
            near &= np.abs(stored[:, 4:] - found[:, 4]) <= _SCORE_TOLERANCE[spec.precision]
            if 2 * (same := near.any(1).sum()) < len(stored):
                raise FrcnnError(
                    f"The engine gives only {same} of the export's {len(stored)} best {name} on "
                    f"its probe, so it was not written: try fp32, or another version of TensorRT."
                )
    return bool(usable)


def _takes(spec: ModelSpec, size: Size) -> bool:
    try:
        return max(spec.fed_size(size)) <= max(spec.largest_fed_size())
    except FrcnnError:
        return False


def _best(rows: Floats) -> Rows:
    best = rows[np.argsort(-rows[:, 4], kind="stable")[:_SAMPLES]]
    return tuple(map(tuple, best.astype(float).round(4).tolist()))


def _run(backend: Backend, png: str, size: Size) -> list[Floats]:
    """The valid rows of both stages. `backend` must always return its details."""
    spec = backend.spec
    small = Image.open(io.BytesIO(base64.b64decode(png)))
    frame = load_frame(small.resize(size[::-1], Image.Resampling.BILINEAR), spec.transform.channels)
    prepared = [backend.prepare(frame)]
    outputs = run_until_settled(lambda vetoes: backend.run(prepared, vetoes, None), spec)
    if spec.standalone:
        rows = np.column_stack([outputs["boxes"][0], outputs["scores"][0]])
        return [rows[:0], rows[: outputs["count"].item()]]
    stages = []
    for stage in ("rpn", "candidate"):
        boxes, scores = outputs[f"{stage}_boxes"].reshape(-1, 4), outputs[f"{stage}_scores"].ravel()
        stages.append(np.column_stack([boxes, scores])[scores >= 0])
    return stages
