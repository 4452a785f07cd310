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
OUTPUTS = {
    "boxes": ("TYPE_FP32", [-1, 4]),
    "scores": ("TYPE_FP32", [-1]),
    "labels": ("TYPE_INT32", [-1]),
    "names": ("TYPE_STRING", [-1]),
    "count": ("TYPE_INT32", [1]),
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
    shape = (len(results), max(map(len, results)))
    arrays: Arrays = {
        "boxes": np.zeros((*shape, 4), np.float32),
        "scores": np.zeros(shape, np.float32),
        "labels": np.zeros(shape, np.int32),
        "names": np.full(shape, b"", object),
    }
    for i, found in enumerate(results):
        columns = (found.boxes, found.scores, found.labels, [name.encode() for name in found.names])
        for array, values in zip(arrays.values(), columns, strict=True):
            array[i, : len(found)] = values
    return arrays | {"count": np.array([[len(found)] for found in results], np.int32)}
