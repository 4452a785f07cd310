"""The small models whose answers are recorded, and the way to ask the real frameworks."""

import json
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from frcnn.evaluation.answers import Answers
from tests.frameworks.oracles.weights import seeded
from tests.helpers import ROOT

HERE = Path(__file__).parent
RECORDED = HERE / "recorded"
FRAMEWORKS, KINDS = ("detectron2", "mmdetection"), ("faster", "mask", "cascade")
CASES = [f"{framework}-{kind}" for framework in FRAMEWORKS for kind in KINDS]
CLASS_NAMES = ("a", "b", "c")


def config_of(case):
    return next((RECORDED / case).glob("config.*"))


def write_images(folder):
    """Blocks of colour and noise, from whole numbers alone, so that every machine has the same."""
    paths = []
    for seed, (height, width) in enumerate([(120, 157), (433, 310), (200, 400), (61, 700)]):
        rng = np.random.default_rng(seed)
        blocks = rng.integers(200, size=(height // 9 + 1, width // 31 + 1, 3))
        pixels = blocks.repeat(9, 0).repeat(31, 1)[:height, :width]
        pixels = pixels + rng.integers(56, size=pixels.shape)
        Image.fromarray(pixels.astype(np.uint8)).save(path := folder / f"{seed}.png")
        paths.append(path)
    return paths


def recorded_answers(case, images):
    return Answers(RECORDED / case / "answers.jsonl", images, CLASS_NAMES, None)


def tensors_of(case):
    """With the names and shapes that the real framework listed."""
    (_, input_range), *rows = map(
        str.split, (RECORDED / case / "shapes.txt").read_text().splitlines()
    )
    return {name: seeded(name, tuple(map(int, shape)), float(input_range)) for name, *shape in rows}


def write_checkpoint(case, folder):
    """Laid out as the framework's own are. detectron2's config goes beside it."""
    arrays = tensors_of(case)
    tensors, path = {name: torch.from_numpy(x) for name, x in arrays.items()}, folder / "model.pth"
    if case.startswith("mmdetection"):
        meta = {"cfg": config_of(case).read_text(), "dataset_meta": {"classes": CLASS_NAMES}}
        torch.save({"meta": meta, "state_dict": tensors}, path)
        return path
    (folder / "config.yaml").write_text(f"_BASE_: {json.dumps(str(config_of(case)))}")
    if case.endswith("faster"):
        path = path.with_suffix(".pkl")
        path.write_bytes(pickle.dumps({"model": arrays, "__author__": "tests"}, 2))
    else:
        torch.save({"model": tensors, "iteration": 1}, path)
    return path


def ask(framework, jobs, folder):
    """Runs the jobs in the real framework, which `make test-frameworks` installs."""
    (listing := folder / f"{framework}.json").write_text(json.dumps(jobs, default=str))
    command = [
        ROOT / f".venv-{framework}/bin/python",
        HERE / f"oracles/run_{framework}.py",
        listing,
    ]
    environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
