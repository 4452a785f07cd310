"""Tiles against SAHI, on a mosaic of a dataset's images whose seams the tiles do not follow.

python -m benchmarks.tiles SOURCE DATASET MODEL.onnx... --split test
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from frcnn import Detections, Detector
from frcnn.cli import options
from frcnn.core.spec import size_text
from frcnn.datasets import Dataset, Sample, load_dataset
from frcnn.evaluation.accuracy import average_precision
from frcnn.media.images import load_frame
from frcnn.runtime.model_files import read_model


def mosaic(data: Dataset, columns: int) -> tuple[Any, Sample]:
    """The images must have one size, and fill the rows."""
    (height, width), samples = data.samples[0].size, data.samples
    cells = np.stack([load_frame(sample.path).pixels for sample in samples])
    pixels = (
        cells.reshape(-1, columns, height, width, 3).swapaxes(1, 2).reshape(-1, columns * width, 3)
    )
    corners = (
        np.float32([i % columns * width, i // columns * height] * 2) for i in range(len(samples))
    )
    boxes = np.concatenate([x.boxes + corner for x, corner in zip(samples, corners, strict=True)])
    rest = (
        np.concatenate([getattr(x, n) for x in samples]) for n in ("labels", "ignored", "areas")
    )
    return pixels, Sample(Path(), pixels.shape[:2], boxes, *rest)


def with_sahi(
    source: str, names: Sequence[str], tile: tuple[int, int], merging: str
) -> Callable[[Any], Detections]:
    """With no pass over the whole image, which would only cost it time and AP here."""
    import torch
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    from frcnn.sources.load import load_source

    network = load_source(source).reference.model.to(memory_format=torch.channels_last)
    mapping = {str(label): name for label, name in enumerate(["-", *names])}
    model = AutoDetectionModel.from_pretrained(
        "torchvision",
        model=network,
        category_mapping=mapping,
        confidence_threshold=0.05,
        device="cpu",
    )

    @torch.inference_mode()
    def detect(pixels: Any) -> Detections:
        share = min(tile) // 5
        found = get_sliced_prediction(
            pixels,
            model,
            slice_height=tile[0],
            slice_width=tile[1],
            overlap_height_ratio=share / tile[0],
            overlap_width_ratio=share / tile[1],
            perform_standard_pred=False,
            postprocess_type=merging.split(",")[0],
            postprocess_match_metric=merging.split(",")[1],
            force_postprocess_type=True,
            verbose=0,
        ).object_prediction_list
        found.sort(key=lambda x: -x.score.value)
        boxes, scores = (
            np.float32([x.bbox.to_xyxy() for x in found]),
            np.float32([x.score.value for x in found]),
        )
        return Detections(
            boxes, scores, np.int64([x.category.id for x in found]), pixels.shape[:2], ()
        )

    return detect


@click.command(help=__doc__)
@click.argument("source")
@click.argument("dataset", type=options.PATH)
@click.argument("models", type=options.PATH, nargs=-1, required=True)
@click.option("--split")
@click.option("--columns", default=9, show_default=True)
@click.option(
    "--merging", multiple=True, default=["GREEDYNMM,IOS", "NMS,IOU", "NMS,IOS"], help="SAHI's."
)
def main(
    source: str,
    dataset: Path,
    models: list[Path],
    split: str | None,
    columns: int,
    merging: list[str],
) -> None:
    names = read_model(models[0]).spec.class_names
    data = load_dataset(dataset, split).for_classes(names)
    data = data.subset(range(len(data) // columns * columns))
    (pixels, truth), tile = mosaic(data, columns), data.samples[0].size

    def race(name: str, detect: Callable[[Any], Detections]) -> None:
        detect(pixels[: 2 * tile[0], : 2 * tile[1]])
        start = time.perf_counter()
        found, seconds = detect(pixels), time.perf_counter() - start
        click.echo(
            f"{name}: AP50 {average_precision([truth], [found], at_50=True):.1f} in {seconds:.1f} s"
        )

    for model in models:
        with Detector(model) as detector:
            separate = detector.predict_batch([sample.path for sample in data.samples])
            ap50 = average_precision(data.samples, separate, at_50=True)
            click.echo(f"{model.name}, on the {len(data)} separate images: AP50 {ap50:.1f}")
            race(
                f"{model.name}, on the {size_text(truth.size)} mosaic",
                partial(detector.predict, tile=tile),
            )
    for way in merging:
        race(f"SAHI, {way}", with_sahi(source, names, tile, way))


if __name__ == "__main__":
    main()
