"""Against what the real frameworks answered for small, seeded models."""

import dataclasses
import json
import pickle

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from frcnn import Detector, FrcnnError
from frcnn.core.contract import Status
from frcnn.export.graph import Graph
from frcnn.export.passes.standalone import make_standalone
from frcnn.models.freeze import freeze, with_fixed_shapes
from frcnn.models.roi_align import Room
from frcnn.runtime.backends.cpu.backend import HostBackend
from frcnn.runtime.model_files import read_model
from frcnn.sources.checkpoints import HEADER_KEY, read_metadata
from frcnn.sources.load import load_source
from frcnn.sources.round_trip import as_checkpoint_would_load
from frcnn.sources.torch_detector import _runner, torch_detector
from frcnn.sources.unpickle import as_tensor, load_inert
from frcnn.training.start import start_model
from tests.export.test_onnx import assert_cuda_kernels
from tests.frameworks.cases import CASES, RECORDED, recorded_answers, tensors_of
from tests.helpers import assert_matches, run, scene


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_its_frameworks_detections(case, checkpoint, images):
    model = load_source(str(checkpoint(case))).model
    rebuilt = as_checkpoint_would_load(model)  # As slim would store it.
    agreement = assert_matches(
        recorded_answers(case, images), torch_detector(rebuilt, device="cpu"), images
    )
    assert (agreement.pairs, bool(agreement.also_compared)) == (100, not case.endswith("faster"))
    assert model.spec.class_names == tuple("abc" if case.startswith("mm") else "123")


def test_a_cpu_export_needs_no_options(checkpoint, images, tmp_path):
    case, path = "mmdetection-cascade", tmp_path / "m.onnx"
    said = run("export", checkpoint(case), "-o", path, "--target", "cpu").stderr
    assert "frcnn verify RESULTS" in said
    for device in ("cpu:onnxruntime", "cpu:openvino"):
        assert_matches(recorded_answers(case, images), Detector(path, device), images)
    assert (
        json.loads(read_model(path).metadata["frcnn.spec"])["format"] == 2
    )  # 0.1.0 must refuse it.


def test_a_gpu_export_runs_however_it_is_fed(checkpoint, images, tmp_path, engine_for, material):
    case, path = "detectron2-cascade", tmp_path / "gpu.onnx"
    run("export", checkpoint(case), "-o", path)
    answers, file = recorded_answers(case, images), read_model(path)
    assert file.spec.thin_rois == 128
    assert_matches(answers, Detector(path, "cpu"), images)
    assert_cuda_kernels(path, material)
    with Detector(engine_for(path)) as on_gpu:
        assert_matches(answers, on_gpu, images[:2])
    standalone = make_standalone(Graph(onnx.load_from_string(file.data), file.spec))
    onnx.save(standalone.proto, alone := tmp_path / "alone.onnx")
    assert_matches(answers, Detector(alone, "cpu"), images)
    assert_cuda_kernels(alone, material)


@pytest.mark.parametrize("case", ["detectron2-faster", "mmdetection-cascade"])
def test_too_many_thin_rois_are_reported_and_the_host_still_gets_the_answer(
    case, checkpoint, images
):
    ours = with_fixed_shapes(freeze(load_source(str(checkpoint(case))).model, "fp32"))
    ours.roi_heads.pool.room, statuses = Room(400, 25), []
    ours.roi_heads.pool.short_list = 12  # So that many count as thin.
    run_network = _runner(ours)

    def watched(inputs):
        outputs = run_network(inputs)
        statuses.append(outputs["status"].max())
        return outputs

    backend = HostBackend(dataclasses.replace(ours.spec, thin_rois=25), "test", watched)
    answers = recorded_answers(case, images)
    assert assert_matches(answers, Detector.from_backend(backend), images[3:]).share == 1
    assert (statuses[0] & Status.TOO_MANY_THIN_ROIS, statuses[-1]) == (8, 0)


def test_a_slimmed_cascade_keeps_its_frameworks_rules(checkpoint, tmp_path):
    for seed in range(16):
        Image.fromarray(scene(seed, (90, 120))).save(tmp_path / f"{seed}.png")
    source, output = checkpoint("mmdetection-cascade"), tmp_path / "out/small.safetensors"
    report = run("slim", source, tmp_path, "-o", output, "--factor", 1.3, "--steps", 2, "--json")
    work = json.loads(report.stdout)["multiply_adds"]
    assert work["original"] >= 1.3 * work["slimmed"]
    original, slimmed = (load_source(str(x)).model for x in (source, output))
    assert slimmed.design.conventions == original.design.conventions
    assert json.loads(read_metadata(output)[HEADER_KEY])["format"] == 2
    assert load_source(str(output), boxes_only=True).model.spec.masks is None
    with pytest.raises(FrcnnError, match="does not train a Cascade"):
        start_model(["a"], init=slimmed)


@pytest.mark.parametrize("ids", [(1, 2, 3), (0, 1, 2), (7, 40, 90)])
def test_verify_takes_an_evaluators_results_whatever_the_category_ids(
    ids, checkpoint, images, tmp_path
):
    case, image = "detectron2-cascade", images[0]
    line = json.loads((RECORDED / case / "answers.jsonl").read_text().splitlines()[0])
    results = [
        {"image_id": 5, "category_id": ids[x["label"] - 1], "score": x["score"]}
        | {
            "bbox": [*x["box"][:2], *np.subtract(x["box"][2:], x["box"][:2])],
            "segmentation": x["mask"],
        }
        for x in line["detections"]
    ]
    dataset = {
        "images": [{"id": 5, "file_name": image.name}],
        "categories": [{"id": i, "name": f"class {i}"} for i in ids[::-1]],
    }
    for name, content in (("results", results), ("dataset", dataset)):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    words = (
        tmp_path / "results.json",
        checkpoint(case),
        image,
        "--dataset",
        tmp_path / "dataset.json",
    )
    assert "25 of 25 detections, with their masks, match" in run("verify", *words).stdout


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_plain_pickle_gives_its_arrays_and_runs_nothing(protocol, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    arrays = {"c": np.arange(6.0).reshape(2, 3), "f": np.arange(6, dtype=">f4").reshape(2, 3).T}
    (path := tmp_path / "m.pkl").write_bytes(pickle.dumps(arrays | {"trap": Trap()}, protocol))
    loaded = {name: as_tensor(value) for name, value in load_inert(path).items()}
    assert (loaded.pop("trap"), (tmp_path / "ran").exists()) == (None, False)
    for name, array in arrays.items():
        assert loaded[name].tolist() == array.tolist()


def test_a_missing_or_foreign_config_says_what_to_do(checkpoint, tmp_path):
    def refusal(*words):
        return run("export", *words, "-o", tmp_path / "m.onnx", code=1).stderr

    for case, cure in (("detectron2-cascade", "cfg.dump()"), ("mmdetection-cascade", ".dump(")):
        tensors = {name: torch.from_numpy(x) for name, x in tensors_of(case).items()}
        torch.save(tensors, path := tmp_path / "bare.pth")
        assert cure in refusal(path)
    assert load_source(str(path), config=RECORDED / case / "config.py").model.layers.box_stages
    other = RECORDED / "detectron2-faster/config.yaml"
    assert "has 3 box stages, and" in refusal(checkpoint("detectron2-cascade"), "--config", other)
    assert "--config goes with a checkpoint" in refusal("demo", "--config", other)
    assert "--arch is for torchvision" in refusal(
        checkpoint(case), "--arch", "fasterrcnn_resnet50_fpn"
    )
