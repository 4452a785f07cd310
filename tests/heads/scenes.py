"""Labelled scenes with masks and keypoints."""

import json

import numpy as np
from pycocotools import mask as coco

from frcnn.datasets.scenes import CLASS_NAMES, KEYPOINT_NAMES, make_scene


def write_coco(folder, count, size=(300, 400)):
    """Masks take each of COCO's forms in turn, and every ninth object is a crowd."""
    images, annotations = [], []
    for seed in range(count):
        scene = make_scene(seed, size)
        scene.image.save(folder / f"{seed}.png")
        images.append({"id": seed, "file_name": f"{seed}.png", "height": size[0], "width": size[1]})
        for box, label, mask, points in zip(
            scene.boxes.tolist(), scene.labels.tolist(), scene.masks, scene.keypoints, strict=True
        ):
            number = len(annotations) + 1
            annotations.append(
                {
                    "id": number,
                    "image_id": seed,
                    "category_id": label,
                    "bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]],
                    "area": int(mask.sum()),
                    "iscrowd": int(number % 9 == 0),
                    "segmentation": _segmentation(mask, number % 3),
                    "keypoints": (points * points[:, 2:]).ravel().tolist(),
                    "num_keypoints": int(points[:, 2].sum()),
                }
            )
    categories = [
        {"id": i, "name": name, "keypoints": KEYPOINT_NAMES}
        for i, name in enumerate(CLASS_NAMES, 1)
    ]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (path := folder / "instances.json").write_text(json.dumps(content))
    return path


def _segmentation(mask, form):
    size = list(mask.shape)
    if form == 0:
        edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
        return {"size": size, "counts": np.diff(edges, prepend=0, append=mask.size).tolist()}
    if form == 1:
        return {"size": size, "counts": coco.encode(np.asfortranarray(mask))["counts"].decode()}
    rows = np.flatnonzero(mask.any(1))[::2]
    left, right = mask[rows].argmax(1), size[1] - mask[rows, ::-1].argmax(1)
    return [np.column_stack([[*left, *right[::-1]], [*rows, *rows[::-1]]]).ravel().tolist()]
