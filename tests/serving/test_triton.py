"""`make test-triton` runs these against a real Triton, in an environment of their own."""

import importlib.util
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from PIL import Image

from frcnn import Detector
from frcnn.core.spec import METADATA_KEY
from tests.helpers import ROOT, STORED, STORED_ONNX, run, scene, stored_repository

NAMES = ['a "quoted" }\nname', "гайка", "import os"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    changed = onnx.load(STORED_ONNX)
    entry = next(entry for entry in changed.metadata_props if entry.key == METADATA_KEY)
    entry.value = json.dumps(json.loads(entry.value) | {"class_names": NAMES})
    onnx.save(changed, path := tmp_path_factory.mktemp("model") / 'odd "name" {.onnx')
    return path


@pytest.fixture(scope="module")
def addresses(model, tmp_path_factory):
    if not importlib.util.find_spec("pytriton"):
        pytest.skip("nvidia-pytriton is not installed")
    from tests.serving.triton import serve

    folder = tmp_path_factory.mktemp("triton")
    run("triton", model, "-o", folder / "repository", "--device", "cpu")
    with serve(folder / "repository", folder) as listening:
        yield listening


def jpeg(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def test_no_text_of_the_users_reaches_the_config(model, tmp_path):
    run("triton", model, "-o", tmp_path, "--instances", 3, "--device", "cuda:1")
    config = (tmp_path / "frcnn/config.pbtxt").read_text()
    assert "count: 3 kind: KIND_GPU gpus: [1]" in config
    assert "dynamic_batching" in config
    assert not any(word in config for word in ("odd", "quoted"))
    assert "--grpc-address=127.0.0.1" in run("triton", model, "-o", tmp_path).stderr
    with (tmp_path / "frcnn/config.pbtxt").open("a") as file:
        file.write("# Tuned for our server.\n")
    assert "--force" in run("triton", model, "-o", tmp_path, code=1).stderr
    assert (
        "letters, digits" in run("triton", model, "-o", tmp_path, "--name", '../x"', code=1).stderr
    )
    assert [path.name for path in tmp_path.iterdir()] == ["frcnn"]


def test_200_requests_from_8_clients_give_predicts_results(addresses, model, photos):
    from tests.serving.triton import ask, grpc

    images = [jpeg(scene(seed, size)) for seed, size in enumerate([(480, 640), (500, 333)] * 4)]
    images += [jpeg(scene() * 0), b"broken", str(photos / "belt-0.png").encode()]
    expected = Detector(model, "cpu").predict_batch(images[:9])

    def client(first):
        with grpc.InferenceServerClient(addresses[0]) as connection:
            for i in (number % len(images) for number in range(first, 200, 8)):
                if i >= len(expected):
                    with pytest.raises(grpc.InferenceServerException, match="known image format"):
                        ask(connection, images[i])
                    continue
                reply = ask(connection, images[i])
                np.testing.assert_allclose(reply.as_numpy("boxes")[0], expected[i].boxes, atol=1e-3)
                np.testing.assert_allclose(
                    reply.as_numpy("scores")[0], expected[i].scores, atol=1e-5
                )
                assert reply.as_numpy("labels")[0].tolist() == expected[i].labels.tolist()
                assert [name.decode() for name in reply.as_numpy("names")[0]] == expected[i].names

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))
    with grpc.InferenceServerClient(addresses[0]) as connection:
        assert ask(connection, *images[7:9]).as_numpy("count").tolist() == [[len(expected[7])], [0]]
        counts = connection.get_inference_statistics("frcnn").model_stats[0]
    assert counts.execution_count < 200


@pytest.mark.usefixtures("addresses")
def test_a_repository_from_the_first_release_still_serves(tmp_path, detector):
    from tests.serving.triton import ask, grpc, serve

    image = (STORED / "belt.png").read_bytes()
    with serve(stored_repository(tmp_path), tmp_path) as listening:
        boxes = ask(grpc.InferenceServerClient(listening[0]), image).as_numpy("boxes")[0]
    np.testing.assert_allclose(boxes, detector.predict(image, 0.5).boxes, atol=1e-3)


def test_the_manuals_http_request_gives_predicts_results(addresses, model, tmp_path, monkeypatch):
    manual = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    recipe = re.search(r"(?s)```python notest\n(import json.*?)```", manual)[1]
    (tmp_path / "photo.jpg").write_bytes(image := jpeg(scene()))
    monkeypatch.chdir(tmp_path)
    exec(recipe.replace("127.0.0.1:8000", addresses[1]), names := {})
    expected = Detector(model, "cpu").predict(image)
    np.testing.assert_allclose(names["found"]["boxes"], expected.boxes.ravel(), atol=0.01)
    assert names["found"]["names"] == list(expected.names)


@pytest.mark.usefixtures("addresses")
def test_masks_and_keypoints_are_served(tmp_path):
    from tests.serving.triton import ask, grpc, serve

    model, images = ROOT / "out/heads.onnx", [jpeg(scene(0) * 0), jpeg(scene(1))]
    for _ in range(2):  # It knows its own config again.
        run("triton", model, "-o", tmp_path / "repository", "--instances", 1)
    with serve(tmp_path / "repository", tmp_path) as (address, _):
        reply = ask(grpc.InferenceServerClient(address), *images)
    expected = Detector(model).predict(images[1])
    assert reply.as_numpy("count").tolist() == [[0], [len(expected)]]
    np.testing.assert_allclose(reply.as_numpy("keypoints")[1], expected.keypoints, atol=0.01)
    assert json.loads(reply.as_numpy("masks")[1, 2]) == expected.masks.run_lengths(2)
