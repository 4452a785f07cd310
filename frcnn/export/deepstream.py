"""Writes what DeepStream's nvinfer needs: a graph, a config and the labels.

nvinfer resizes in uint8, which would change the detections. So the graph's input has the camera's
own size, which leaves nvinfer nothing to do but make it planar floats. The outputs are those that
the stock TensorFlow SSD parser reads.
"""

import hashlib
import logging
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from frcnn.core.choosing import thresholds_for
from frcnn.core.contract import Status
from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath, read_bytes
from frcnn.core.outputs import Kind, Output, claim, write_all
from frcnn.core.spec import METADATA_KEY, ModelSpec, Size
from frcnn.export.checks.probe import PROBE_KEY
from frcnn.export.graph import Graph, fixed_to_camera
from frcnn.export.passes.standalone import make_standalone
from frcnn.runtime.graphs.editing import (
    Builder,
    keep_outputs,
    metadata_of,
    rename,
    set_metadata,
    set_nodes,
)
from frcnn.runtime.model_files import (
    DEEPSTREAM_KEY,
    ONNX_FILE,
    check_batch,
    is_engine,
    names_text,
    read_onnx,
)

GRAPH, CONFIG, LABELS = "model.onnx", "config_infer.txt", "labels.txt"
_COLOR_FORMATS = {3: 0, 1: 2}
"""nvinfer's numbers for RGB and grey, by the number of channels."""
_CONFIG = """\
# Written by frcnn deepstream. Build the engine first, in this folder, on the GPU that will run it:
#   {build}
# There is no onnx-file here: nvinfer would build that in precisions of its own choosing.
# Give nvstreammux the camera's size, width={width} and height={height}, so that nothing resizes it.

[property]
gie-unique-id=1
process-mode=1
network-type=0
model-engine-file={engine}
labelfile-path={labels}
num-detected-classes={classes}
batch-size={batch}
# The graph resizes and normalises, and does its own NMS.
model-color-format={color_format}
net-scale-factor=1
maintain-aspect-ratio=0
cluster-mode=4
parse-bbox-func-name=NvDsInferParseCustomTfSSD
custom-lib-path=/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so

[class-attrs-all]
pre-cluster-threshold={conf}
"""
log = logging.getLogger(__name__)


def write_deepstream(
    model: StrPath,
    folder: StrPath,
    *,
    image_size: Size | None = None,
    batch: int = 1,
    conf: float | None = None,
    force: bool = False,
) -> str:
    """Write the files for `batch` cameras of `image_size`, and return the command that
    builds the engine there. An earlier run's files are replaced, unless they were edited.
    """
    if is_engine(model):
        raise FrcnnError(f"{model} is an engine, and this needs the ONNX file that it came from.")
    file = read_onnx(model)
    spec = _camera_spec(model, file.spec, image_size)
    check_batch(batch)
    thresholds_for(spec, conf)
    graph = Graph(onnx.load_from_string(file.data), spec).with_spec(spec)
    if spec.has_maps:
        log.info("The parser reads boxes only, so the mask or keypoint head is left out.")
    graph = graph if spec.standalone else make_standalone(graph)
    data = _for_nvinfer(graph, batch).SerializeToString()
    # Named after the graph, so that an earlier graph's engine is never run with these labels.
    engine = f"model-{hashlib.sha256(data).hexdigest()[:8]}.engine"
    build = f"trtexec --onnx={GRAPH} --saveEngine={engine} --stronglyTyped --noTF32"
    height, width = spec.typical_image_size()
    config = _CONFIG.format(
        build=build,
        engine=engine,
        labels=LABELS,
        height=height,
        width=width,
        classes=len(spec.class_names),
        batch=batch,
        color_format=_COLOR_FORMATS[spec.transform.channels],
        conf=float(spec.detections.score_threshold if conf is None else conf),
    )
    folder, labels = Path(folder), _labels(spec)
    labels_kind = Kind(
        "the labels of the model beside it",
        lambda path: read_bytes(path, 1 << 24) in (labels, _earlier_labels(folder / GRAPH)),
    )
    # The labels go first, while the earlier graph still vouches for the earlier ones.
    contents = {
        Output(folder / LABELS, labels_kind, force): labels,
        Output(folder / GRAPH, _GRAPH, force): data,
        Output(folder / CONFIG, _UNEDITED_CONFIG, force): _signed(config.encode()),
    }
    with claim(*contents, inputs=[model]):
        write_all(contents)
    return build


def _camera_spec(model: StrPath, spec: ModelSpec, image_size: Size | None) -> ModelSpec:
    spec = fixed_to_camera(model, spec, image_size)
    if not spec.image_size:
        raise FrcnnError("nvinfer takes one size: give the camera's, with --image-size HxW.")
    if spec.transform.channels not in _COLOR_FORMATS:
        raise FrcnnError(
            f"nvinfer gives RGB or grey, and {model} takes {spec.transform.channels} channels."
        )
    return spec


def _for_nvinfer(standalone: Graph, batch: int) -> onnx.ModelProto:
    model, spec = standalone.copy().proto, standalone.spec
    graph, (height, width) = model.graph, spec.typical_image_size()
    before, after = Builder(graph, "from_nvinfer"), Builder(graph, "to_nvinfer")
    rename(graph, {"image": before("Transpose", "frames", perm=[0, 2, 3, 1])})

    def floats(name: str) -> str:
        return after("Cast", name, to=TensorProto.FLOAT)

    rows, yxyx = spec.detections.top_n, after("Gather", "boxes", [1, 0, 3, 2], axis=2)
    is_finite = after("Less", "status", np.int32(Status.OVERFLOW))
    outputs = {
        # The parser never reads the status, and must not show what overflowed.
        "num_detections": (after("Mul", floats("count"), floats(is_finite)), [1]),
        "detection_scores": ("scores", [rows]),
        "detection_classes": (after("Relu", after("Sub", floats("labels"), 1.0)), [rows]),
        "detection_boxes": (after("Div", yxyx, np.array([height, width] * 2, float)), [rows, 4]),
    }
    named = [helper.make_node("Identity", [value], [name]) for name, (value, _) in outputs.items()]
    set_nodes(graph, [*before.nodes, *graph.node, *after.nodes, *named])

    def declared(name: str, shape: list[int], kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, [batch, *shape])

    del graph.input[:], graph.output[:]
    graph.input.append(declared("frames", [spec.transform.channels, height, width]))
    graph.output.extend(declared(name, shape) for name, (_, shape) in outputs.items())
    graph.output.append(declared("status", [1], TensorProto.INT32))
    keep_outputs(model)
    set_metadata(model, {METADATA_KEY: None, PROBE_KEY: None, DEEPSTREAM_KEY: spec.to_json()})
    return model


def _labels(spec: ModelSpec) -> bytes:
    """nvinfer ends a name at a semicolon, and would skip an empty line."""
    return names_text([name.replace(";", ",").strip() or "?" for name in spec.class_names])


def _earlier_labels(graph: Path) -> bytes | None:
    """None unless `graph` is one that this wrote."""
    if not (graph.is_file() and graph.stat().st_size and ONNX_FILE.recognises(graph)):
        return None
    try:
        text = metadata_of(onnx.load_from_string(read_bytes(graph)))[DEEPSTREAM_KEY]
    except (DecodeError, KeyError):
        return None
    return _labels(ModelSpec.from_json(text, graph))


def _signed(config: bytes) -> bytes:
    return config + f"\n# As written: {hashlib.sha256(config).hexdigest()[:16]}\n".encode()


def _is_unedited(path: Path) -> bool:
    found = read_bytes(path, 1 << 16)
    return found == _signed(found.rpartition(b"\n# As written")[0])


_GRAPH = Kind("a graph that frcnn wrote for DeepStream", lambda path: bool(_earlier_labels(path)))
_UNEDITED_CONFIG = Kind("a config as frcnn wrote it", _is_unedited)
