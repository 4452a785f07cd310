"""Runs an exported model with other settings, as far as those are not baked into its weights."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import numpy_helper

from frcnn.core.boxes import Floats, cell_anchors
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.records import load_record
from frcnn.core.settings import SETTINGS_KEY, Overrides, Settings
from frcnn.evaluation.agreement import Predictor
from frcnn.media.images import ImageLike
from frcnn.runtime.backends.cpu.backend import HostBackend, Runner
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.detector import Detector
from frcnn.runtime.graphs.adapt import adapt_for_cpu
from frcnn.runtime.model_files import OnnxFile

_ANCHORS = {"anchor_sizes", "aspect_ratios"}


class OnnxVariants:
    """The input's size and normalisation are only numbers in the spec, and anchors one constant."""

    def __init__(self, file: OnnxFile) -> None:
        self._file, self._runners = file, dict[bytes, Runner]()
        transform, stored = file.spec.transform, file.metadata.get(SETTINGS_KEY)
        self._knows_anchors = bool(stored) and transform.filter == "float"
        self.settings = replace(
            load_record(Settings, stored, "The model's settings") if stored else Settings(),
            min_size=transform.min_size,
            max_size=transform.max_size,
            resize=transform.min_size is not None,
            image_mean=transform.mean,
            image_std=transform.std,
            score_threshold=file.spec.detections.score_threshold,
            norm_eps=None,  # It is folded into the weights.
        )

    def __call__(self, overrides: Overrides) -> Predictor:
        if _ANCHORS & overrides.keys() and not self._knows_anchors:
            raise FrcnnError("The export does not say which anchors it has.")
        settings, spec = replace(self.settings, **overrides), self._file.spec
        repeats = spec.transform.channels // len(settings.image_mean)
        transform = replace(
            spec.transform,
            min_size=settings.min_size if settings.resize else None,
            max_size=settings.max_size,
            mean=settings.image_mean * repeats,
            std=settings.image_std * repeats,
        )
        backend = HostBackend(replace(spec, transform=transform), "variant", self._runner(settings))
        return _Above(Detector.from_backend(backend), settings.score_threshold)

    def _runner(self, settings: Settings) -> Runner:
        old, new = _cells(self.settings), _cells(settings)
        if (key := new.tobytes()) not in self._runners:
            graph = onnx.load_from_string(self._file.data)
            for tensor in graph.graph.initializer:
                is_like = math.prod(tensor.dims) == old.size
                if is_like and np.array_equal(numpy_helper.to_array(tensor).ravel(), old):
                    tensor.CopyFrom(numpy_helper.from_array(new.reshape(tensor.dims), tensor.name))
            self._runners = {key: cpu_runner(adapt_for_cpu(graph))}
        return self._runners[key]


def _cells(settings: Settings) -> Floats:
    groups = settings.anchor_sizes[settings.drop_levels :]
    return np.concatenate([cell_anchors(sizes, settings.aspect_ratios) for sizes in groups]).ravel()


@dataclass(frozen=True)
class _Above:
    detector: Detector
    threshold: float

    def predict(self, image: ImageLike) -> Detections:
        return self.detector.predict(image, self.threshold)
