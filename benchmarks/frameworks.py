"""Times detectron2's and MMDetection's default ResNet-50s, in their own code and exported.

    python -m benchmarks.frameworks SOURCE IMAGES

SOURCE is a torchvision ResNet-50 with COCO's 91 labels, whose weights are put into them. Run
`make record-frameworks` first, which installs the two.
"""

import json
import statistics
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import ImageOps

from frcnn import Detector
from frcnn.cli import options
from frcnn.evaluation.agreement import measure_agreement
from frcnn.evaluation.answers import Answers
from frcnn.evaluation.latency import time_calls, warm_up
from frcnn.export import export_onnx
from frcnn.media.images import load_frame
from frcnn.media.inputs import find_images
from frcnn.sources.load import load_source
from tests.frameworks.cases import ask
from tests.frameworks.stock import STOCK, write_coco_weights

_REPEATS = 3


@click.command(help=__doc__)
@click.argument("source")
@click.argument("images", type=options.PATH)
@click.option(
    "--framework", "frameworks", type=click.Choice(STOCK), multiple=True, default=list(STOCK)
)
def main(source: str, images: Path, frameworks: tuple[str, ...]) -> None:
    click.echo("| Framework | Model | Its own, ms | frcnn, ms | The same |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        weights, photos = write_coco_weights(load_source(source).model, folder), []
        for file in find_images(images)[:2]:
            ImageOps.fit(load_frame(file).to_pil(), (640, 480)).save(folder / f"{file.stem}.png")
            photos.append(folder / f"{file.stem}.png")
        for framework in frameworks:
            for kind, config in STOCK[framework].items():
                job = {"config": config, "weights": weights, "images": photos, "folder": folder}
                ask(framework, [job | {"repeats": _REPEATS}], folder)
                click.echo(f"| {framework} | {kind} | {_compare(folder, photos)} |")


def _compare(folder: Path, photos: list[Path]) -> str:
    theirs = statistics.median(json.loads((folder / "times.json").read_text())[1:])
    export_onnx(load_source(str(folder / "model.pth")), folder / "m.onnx", target="cpu")
    with Detector(folder / "m.onnx") as detector:

        def detect(pixels: np.ndarray) -> object:
            return list(detector.predict(pixels).masks or ())

        arrays = [load_frame(photo).host_pixels() for photo in photos]
        warm_up(detect, arrays)
        ours = statistics.median(time_calls(detect, arrays, 0, _REPEATS * len(arrays)))
        answers = Answers(folder / "answers.jsonl", photos, detector.spec.class_names, None)
        same = measure_agreement(answers, detector, photos, "fp32")
    ratio = f"{theirs / ours:.2f}\N{MULTIPLICATION SIGN}"
    return f"{theirs:,.0f} | {ours:,.0f} ({ratio}) | {same.pairs} of {same.counted}"


if __name__ == "__main__":
    main()
