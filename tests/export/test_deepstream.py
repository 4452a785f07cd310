"""DeepStream cannot run without a GPU, so `nvinfer` here follows its documented steps."""

import configparser
import dataclasses
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from frcnn import Detections
from frcnn.datasets.scenes import CLASS_NAMES
from frcnn.export.graph import Graph
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.model_files import read_model
from tests.helpers import STORED_ONNX, assert_matches, run, scene
from tests.torch_helpers import reference_of

CAMERA = ("--image-size", "360x640")


def nvinfer(folder):
    """A function from a batch of frames to each one's detections, as the config asks."""
    config = configparser.ConfigParser()
    config.read(folder / "config_infer.txt")
    settings, threshold = config["property"], config["class-attrs-all"]["pre-cluster-threshold"]
    assert (settings["network-type"], settings["cluster-mode"]) == ("0", "4")
    assert settings["parse-bbox-func-name"] == "NvDsInferParseCustomTfSSD"
    lines = (folder / settings["labelfile-path"]).read_text().split("\n")
    names = [line.split(";")[0] for line in lines if line]
    model = onnx.load(folder / "model.onnx")
    ((name, shape),) = [(x.name, x.type.tensor_type.shape.dim) for x in model.graph.input]
    batch, _, height, width = (side.dim_value for side in shape)
    assert batch == int(settings["batch-size"])
    network = cpu_runner(model.SerializeToString())

    def parse(count, scores, classes, boxes):
        assert {x.dtype for x in (count, scores, classes, boxes)} == {np.dtype("float32")}
        wanted = (scores >= float(threshold)) & (classes < int(settings["num-detected-classes"]))
        wanted[int(count[0]) :] = False
        sides = np.float32([width, height] * 2)
        boxes = (boxes[wanted][:, [1, 0, 3, 2]] * sides).clip(0, sides - 1)
        labels = np.array([CLASS_NAMES.index(names[int(i)]) + 1 for i in classes[wanted]])
        return Detections(boxes, scores[wanted], labels, (height, width), CLASS_NAMES)

    def infer(frames):
        pixels = np.stack(frames)[..., :: {"0": 1, "1": -1}[settings["model-color-format"]]]
        planar = pixels.transpose(0, 3, 1, 2) * np.float32(settings["net-scale-factor"])
        outputs = network({name: planar})
        layers = ("num_detections", "detection_scores", "detection_classes", "detection_boxes")
        return list(map(parse, *(outputs[layer] for layer in layers)))

    return infer


@pytest.mark.parametrize("standalone", [False, True])
def test_nvinfers_steps_give_torchvisions_detections(standalone, export_demo, demo_model, tmp_path):
    run("deepstream", export_demo(standalone=standalone), *CAMERA, "--batch", 2, "-o", tmp_path)
    infer, reference = nvinfer(tmp_path), reference_of(demo_model)

    def expected(image):  # The parser keeps boxes off the last row and column.
        found = reference.predict(image)
        return dataclasses.replace(found, boxes=found.boxes.clip(0, np.float32([639, 359] * 2)))

    second = SimpleNamespace(predict=lambda image: infer([image[::-1], image])[1])
    images = [scene(seed, (360, 640)) for seed in range(4)]
    assert assert_matches(SimpleNamespace(predict=expected), second, images).pairs > 20


def test_tensorrt_builds_it_with_no_shapes_given(export_demo, tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    command = run("deepstream", export_demo("fp16"), *CAMERA, "-o", tmp_path).stderr
    engine = command.split("--saveEngine=")[1].split()[0]
    assert f"model-engine-file={engine}\n" in (tmp_path / "config_infer.txt").read_text()
    builder = trt.Builder(logger := trt.Logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    assert (parser := trt.OnnxParser(network, logger)).parse_from_file(str(tmp_path / "model.onnx"))
    assert builder.build_serialized_network(network, builder.create_builder_config())
    assert not parser.num_errors


def test_it_replaces_its_own_files_and_no_others(tmp_path):
    file = read_model(STORED_ONNX)
    renamed = dataclasses.replace(file.spec, class_names=("a;b", "", "c\n[property]"))
    onnx.save(Graph(onnx.load(STORED_ONNX), renamed).with_spec(renamed).proto, tmp_path / "m.onnx")
    folder = tmp_path / "out"
    first = run("deepstream", tmp_path / "m.onnx", *CAMERA, "-o", folder).stderr
    assert (folder / "labels.txt").read_text() == "a,b\n?\nc [property]\n"
    again = ("deepstream", STORED_ONNX, *CAMERA, "-o", folder, "--conf", 0.9)
    assert run(*again).stderr != first  # Another engine's name.
    assert nvinfer(folder)([scene(0, (360, 640))])[0].scores.min() >= 0.9
    for name in ("config_infer.txt", "labels.txt"):
        edited = (folder / name).read_text().replace("t", "T", 1)
        (folder / name).write_text(edited)
        assert "--force" in run(*again, code=1).stderr
        assert (folder / name).read_text() == edited
        run(*again, "--force")
    assert "for DeepStream alone" in run("info", folder / "model.onnx", code=1).stderr


def test_what_nvinfer_cannot_run_is_refused(export_demo, tmp_path):
    assert "--image-size" in run("deepstream", STORED_ONNX, "-o", tmp_path, code=1).stderr
    for_cpu = export_demo("fp32", "cpu")
    assert "--target cpu" in run("deepstream", for_cpu, *CAMERA, "-o", tmp_path, code=1).stderr
    assert not list(tmp_path.iterdir())
