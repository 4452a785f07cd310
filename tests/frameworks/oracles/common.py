"""What the two scripts share. Each is given a JSON file with a list of jobs:

config, options  a file, or the name of one of the framework's own, and changes to it
weights          an .npz file with torchvision's names. Other tensors are seeded
images, folder   what to run on, and where to write
train_on         a COCO file to train on briefly, and then to run the framework's evaluator on
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as coco
from weights import from_torchvision, seeded


def jobs():
    for job in json.loads(Path(sys.argv[1]).read_text()):
        Path(job["folder"]).mkdir(parents=True, exist_ok=True)
        yield job, Path(job["folder"])


def fill(model, job, folder, names, *, is_bgr, std):
    """Sets every tensor, and lists their shapes."""
    given = dict(np.load(job["weights"])) if job.get("weights") else {}
    if given:
        first = given["backbone.body.conv1.weight"] * (std / 57.5)
        given["backbone.body.conv1.weight"] = first[:, ::-1].copy() if is_bgr else first
    shapes = {}
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and "anchor_generator" not in name:
            shapes[name] = shape = tuple(tensor.shape)
            values = from_torchvision(name, shape, given, names) if given else None
            tensor.copy_(
                torch.from_numpy(seeded(name, shape, 57.5 / std) if values is None else values)
            )
    lines = (f"{name} {' '.join(map(str, shape))}\n" for name, shape in shapes.items())
    (folder / "shapes.txt").write_text(f"input_range {57.5 / std}\n" + "".join(lines))


def answer(job, folder, read, detect):
    """`detect` gives boxes, scores, labels from 0 and masks or None, for what `read` gives."""
    times = []
    with (folder / "answers.jsonl").open("w") as file:
        for path in job["images"]:
            image = read(path)
            for _ in range(job.get("repeats", 1)):
                start = time.perf_counter()
                boxes, scores, labels, masks = detect(image)
                times.append(1000 * (time.perf_counter() - start))
            rows = zip(boxes.tolist(), scores.tolist(), labels.tolist(), strict=True)
            found = [
                {"box": [round(x, 4) for x in box], "score": round(score, 6), "label": label + 1}
                for box, score, label in rows
            ]
            for detection, mask in zip(found, () if masks is None else masks.numpy(), strict=False):
                encoded = coco.encode(np.asfortranarray(mask))
                detection["mask"] = {"size": encoded["size"], "counts": encoded["counts"].decode()}
            print(json.dumps({"source": Path(path).name, "detections": found}), file=file)
    (folder / "times.json").write_text(json.dumps(times))
