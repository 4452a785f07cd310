"""Labelled images, from Pascal VOC, COCO and YOLO."""

from frcnn.datasets.dataset import Dataset, Sample
from frcnn.datasets.labels import Reading
from frcnn.datasets.layouts import load_dataset, split_names

__all__ = ["Dataset", "Reading", "Sample", "load_dataset", "split_names"]
