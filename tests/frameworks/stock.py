"""The frameworks' default ResNet-50 configs, with real weights and photos to run them on."""

import numpy as np
from PIL import Image
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

STOCK = {
    "detectron2": {
        "faster": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
        "mask": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
        "cascade": "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
    },
    "mmdetection": {
        "faster": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
        "mask": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
        "cascade": "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
    },
}


def write_coco_weights(model, folder):
    """A torchvision model's tensors, and which of its 91 labels are COCO's 80 classes."""
    names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    classes = [label for label, name in enumerate(names) if label and name != "N/A"]
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    np.savez(path := folder / "coco.npz", classes=classes, **arrays)
    return path


def write_photos(source, folder):
    """One as it is, one that is shrunk a long way, and a tall one."""
    files, paths = sorted(source.glob("*.jpg")), []
    for file, size in zip(files, [None, (2600, 1100), (400, 1200)], strict=False):
        with Image.open(file) as photo:
            photo.convert("RGB").resize(size or photo.size).save(
                path := folder / f"{file.stem}.png"
            )
        paths.append(path)
    return paths
