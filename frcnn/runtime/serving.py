"""The model that Triton's Python backend runs: encoded images in, detections out."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.core.contract import Arrays
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.runtime.backends.base import usable_cores
from frcnn.runtime.backends.choose import runs_on_cpu
from frcnn.runtime.detector import Detector
from frcnn.runtime.model_files import read_model

SETTINGS_FILE = "settings.json"
Outputs = dict[str, tuple[str, list[int]]]
"""Each one's type and dimensions, as in Triton's config."""


def served_outputs(*, masks: bool, keypoints: bool) -> Outputs:
    return {
        "boxes": ("TYPE_FP32", [-1, 4]),
        "scores": ("TYPE_FP32", [-1]),
        "labels": ("TYPE_INT32", [-1]),
        "names": ("TYPE_STRING", [-1]),
        "count": ("TYPE_INT32", [1]),
        **({"masks": ("TYPE_STRING", [-1])} if masks else {}),
        **({"keypoints": ("TYPE_FP32", [-1, -1, 3])} if keypoints else {}),
    }


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        settings = json.loads((folder / SETTINGS_FILE).read_text())
        groups = json.loads(args["model_config"])["instance_group"]
        model, asked = read_model(folder / settings["model"]), settings["device"]
        # For "auto", Triton offers any GPU that it sees, even one that this model cannot use.
        stays_on_cpu = asked == "auto" and runs_on_cpu(model, asked)
        if args["model_instance_kind"] == "GPU" and not stays_on_cpu:
            device = f"cuda:{args['model_instance_device_id']}"
        else:
            device = asked if asked.startswith("cpu") else "cpu"
        threads = max(usable_cores() // sum(group["count"] for group in groups), 1)
        self._detector = Detector(model, device, threads=threads)
        self._conf = settings["conf"]

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        import triton_python_backend_utils as triton

        # As bytes, never as str: a str would be opened as a path on the server.
        batches = [
            [bytes(x) for x in triton.get_input_tensor_by_name(request, "image").as_numpy().ravel()]
            for request in requests
        ]
        images = [image for batch in batches for image in batch]
        results = self._detector.stream(images, self._conf, return_errors=True)
        responses = []
        for batch in batches:
            own = list(itertools.islice(results, len(batch)))
            found = [result for result in own if isinstance(result, Detections)]
            if failed := [result for result in own if isinstance(result, FrcnnError)]:
                error = triton.TritonError(str(failed[0]), triton.TritonError.INVALID_ARG)
                responses.append(triton.InferenceResponse(error=error))
            else:
                tensors = [triton.Tensor(name, values) for name, values in _padded(found).items()]
                responses.append(triton.InferenceResponse(tensors))
        return responses

    def finalize(self) -> None:
        self._detector.close()


def _padded(results: Sequence[Detections]) -> Arrays:
    """A request's images, each padded to the most detections that any of them has."""
    each, most = list(map(_columns, results)), max(map(len, results))
    arrays: Arrays = {"count": np.array([[len(found)] for found in results], np.int32)}
    for name, first in each[0].items():
        blank = b"" if first.dtype == object else 0
        arrays[name] = np.full((len(results), most, *first.shape[1:]), blank, first.dtype)
        for padded, columns in zip(arrays[name], each, strict=True):
            padded[: len(columns[name])] = columns[name]
    return arrays


def _columns(found: Detections) -> Arrays:
    columns: Arrays = {
        "boxes": found.boxes,
        "scores": found.scores,
        "labels": found.labels.astype(np.int32),
        "names": np.array([name.encode() for name in found.names], object),
    }
    if found.masks is not None:
        masks = map(found.masks.run_lengths, range(len(found)))
        columns["masks"] = np.array([json.dumps(mask).encode() for mask in masks], object)
    if found.keypoints is not None:
        columns["keypoints"] = found.keypoints
    return columns
