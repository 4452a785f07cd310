"""The other ways to run a torchvision Faster R-CNN, each set up as its best user would.

Each gives a function from uint8 RGB pixels on the host to boxes, scores and labels on the host, and
then any masks, as whole images.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from frcnn.runtime.backends.cpu.onnx_runtime import import_onnxruntime
from frcnn.runtime.backends.cpu.openvino import import_openvino

Detect = Callable[[Any], Any]
OUTPUTS = ["boxes", "scores", "labels", "masks"]


def torchvision(model: Any, device: str, *, half: bool = False, compiled: bool = False) -> Detect:
    import torch

    on_gpu = device != "cpu"
    torch.backends.cudnn.benchmark = True
    # cuDNN would run fp32 convolutions in TF32, whose mantissa is a half's.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    model = model.to(device).eval()
    if half or not on_gpu:
        model = model.to(memory_format=torch.channels_last)
        model.backbone.register_forward_pre_hook(
            lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
        )
    if compiled:
        model.backbone = torch.compile(model.backbone, mode="reduce-overhead")

    @torch.inference_mode()
    def detect(pixels: Any) -> Any:
        image = torch.tensor(pixels).to(device).permute(2, 0, 1) / 255  # Converted after the copy.
        with torch.autocast("cuda" if on_gpu else "cpu", enabled=half):
            found = model([image])[0]
        return [found[name].cpu().numpy() for name in OUTPUTS if name in found]

    return detect


def export_old(model: Any, pixels: Any, path: Path, *, pastes: bool = True) -> None:
    """With the TorchScript exporter: the default one fails on this model.

    Unless it `pastes` them, which takes a Loop, its masks stay small.
    """
    import torch

    paste = "torchvision.models.detection.transform.paste_masks_in_image"
    small = mock.patch(paste, lambda masks, *_: masks)
    with warnings.catch_warnings(), contextlib.nullcontext() if pastes else small:
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            ([torch.from_numpy(_floats(pixels))],),
            path,
            dynamo=False,
            opset_version=17,
            input_names=["image"],
            output_names=["boxes", "labels", "scores", *["masks"] * model.roi_heads.has_mask()],
            dynamic_axes={"image": {1: "height", 2: "width"}},
        )


def onnxruntime(path: Path, device: str, *, half: bool = False) -> Detect:
    ort = import_onnxruntime()
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    if device != "cpu":
        ort.preload_dlls()
    settings = {} if device == "cpu" else {"use_tf32": "0"}
    model = _in_half(path) if half else str(path)
    session = ort.InferenceSession(model, providers=[(provider, settings)])
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")
    names = OUTPUTS[: len(session.get_outputs())]
    return lambda pixels: session.run(names, {"image": _floats(pixels)})


def openvino(path: Path, timed_sizes: Collection[tuple[int, int]]) -> Detect:
    """Compiled for each of the sizes that are timed, and once more for all others."""
    core = import_openvino().Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}

    @cache
    def request_for(size: tuple[int, int] | None) -> Any:
        network = core.read_model(path)
        if size:
            network.reshape([3, *size])
        return core.compile_model(network, "CPU", settings).create_infer_request()

    def detect(pixels: Any) -> Any:
        size = pixels.shape[:2] if pixels.shape[:2] in timed_sizes else None
        outputs = request_for(size).infer([_floats(pixels)], share_inputs=True)
        return [outputs[name] for name in OUTPUTS[: len(outputs)]]

    return detect


def pasting_on_the_host(open_route: Callable[[], Detect]) -> Detect:
    """For an export whose masks stay small, with torchvision's own function."""
    import torch
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    inner = open_route()

    def detect(pixels: Any) -> Any:
        *rest, masks = inner(pixels)
        pasted = paste_masks_in_image(torch.tensor(masks), torch.tensor(rest[0]), pixels.shape[:2])
        return [*rest, pasted.numpy()]

    return detect


def quantize_with_nncf(path: Path, images: Sequence[Any], output: Path) -> None:
    """The learned layers only, as box arithmetic does not survive int8."""
    ov = import_openvino()
    os.environ["NNCF_CI"] = "1"  # With this it sends no usage reports,
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # and now it could not.
    import nncf

    network = ov.Core().read_model(path).clone()  # Without dead nodes, which NNCF trips on.
    learned = ("/backbone/", "/rpn/head/conv", "/roi_heads/box_head/")
    names = (node.get_friendly_name() for node in network.get_ops())
    others = nncf.Scope([x for x in names if not x.startswith(learned)], validate=False)
    data = nncf.Dataset(images, _floats)
    with contextlib.redirect_stdout(sys.stderr):
        quantized = nncf.quantize(network, data, subset_size=len(images), ignored_scope=others)
    ov.save_model(quantized, output, compress_to_fp16=False)


def tensorrt(path: Path, sizes: Sequence[tuple[int, int]], *, half: bool = False) -> Detect:
    """Through Polygraphy, which handles the outputs whose shapes depend on the data."""
    from polygraphy.backend import trt as poly

    model = _in_half(path) if half else path.read_bytes()
    network = poly.NetworkFromOnnxBytes(model, strongly_typed=True)
    corners = (np.min(sizes, 0).tolist(), sizes[0], np.max(sizes, 0).tolist())
    profile = poly.Profile().add("image", *((3, *size) for size in corners))
    config = poly.CreateConfig(tf32=False, profiles=[profile])
    runner = poly.TrtRunner(poly.EngineFromNetwork(network, config))
    runner.activate()

    def detect(pixels: Any) -> Any:
        outputs = runner.infer({"image": _floats(pixels)}, check_inputs=False)
        return [outputs[name].copy() for name in OUTPUTS if name in outputs]

    return detect


def _in_half(path: Path) -> bytes:
    """Only the learned layers: box areas overflow a half."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(path)
    learned = ("/backbone/", "/rpn/head/", "/roi_heads/box_head/")
    graphs, others = [model.graph], []
    for graph in graphs:
        others += [node.name for node in graph.node if not node.name.startswith(learned)]
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    converted = convert_float_to_float16(model, keep_io_types=True, node_block_list=others)
    return bytes(converted.SerializeToString())


def _floats(pixels: Any) -> Any:
    return np.divide(pixels.transpose(2, 0, 1), np.float32(255), order="C")
