"""Options that several commands share."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from tqdm import tqdm

from frcnn.core.errors import FrcnnError, require
from frcnn.core.files import read_text
from frcnn.core.settings import Overrides, Settings, option_name

if TYPE_CHECKING:
    from frcnn.datasets import Dataset, Reading
    from frcnn.runtime.detector import Detector
    from frcnn.sources.source import Source

Command = TypeVar("Command", bound=Callable[..., Any])
Item = TypeVar("Item")
PATH = click.Path(path_type=Path)
LARGEST = 10**9
COUNT = click.IntRange(1, LARGEST)


class Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, example: str, parse: Callable[[str], Any]) -> None:
        self.name, self._example, self._parse = name, example, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError:
            self.fail(f"expected {self._example}, got {value!r}.", param, ctx)


def _size(text: str) -> tuple[int, int]:
    height, width = map(int, re.split("[xX\N{MULTIPLICATION SIGN}]", text))
    if not 1 <= min(height, width) <= max(height, width) <= LARGEST:
        raise ValueError
    return height, width


def _numbers(text: str, above: float = 0) -> tuple[float, ...]:
    numbers = tuple(float(word) for word in text.split(","))
    if not all(above < number <= LARGEST for number in numbers):
        raise ValueError
    return numbers


def _fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError
    return float(text)


def _thresholds(text: str) -> float | dict[str, float]:
    """A name may hold commas, since each one ends at its number."""
    if "=" not in text:
        return _fraction(text)
    others, named = re.fullmatch(r"(?s)(?:([\d.]+),)?(.*?)", text).groups()  # type: ignore[union-attr]
    *pairs, rest = re.split(r"=\s*([\d.]+)\s*(?:,|$)", named)
    by_name = {name.strip(): _fraction(x) for name, x in zip(pairs[::2], pairs[1::2], strict=True)}
    return by_name | {"*": _fraction(others or rest)} if others or rest else by_name


THRESHOLDS = Parsed("0..1,NAME=0..1", "a number from 0 to 1, or such as 0.5,nut=0.8", _thresholds)
SIZE = Parsed("HxW", "HEIGHTxWIDTH, such as 1080x1920", _size)
FRACTION = Parsed("0..1", "a number from 0 to 1", _fraction)
POSITIVE = Parsed("NUMBER", "a positive number", lambda text: _numbers(str(float(text)))[0])
NUMBERS = Parsed("A,B,C", "positive numbers, such as 0.5,1,2", _numbers)
_SIGNED = Parsed("A,B,C", "numbers, such as 0.5,0.5,0.5", lambda text: _numbers(text, -LARGEST))
_GROUPS = Parsed(
    "A,B,C",
    "sizes such as 32,64,128,256,512, or 32,48/64,96 for groups",
    lambda text: tuple(map(_numbers, text.split("/"))),
)

device = click.option(
    "--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N."
)
force = click.option(
    "--force", is_flag=True, help="Replace a file that frcnn did not write, or unfinished work."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
plot = click.option("--plot", type=PATH, metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")
conf = click.option("--conf", type=FRACTION, help="Lowest score to report.  [default: the model's]")
image_size = click.option(
    "--image-size", type=SIZE, help="Fix the model to a camera's size, height first."
)
target = click.option(
    "--target",
    type=click.Choice(["gpu", "cpu"]),
    default="gpu",
    show_default=True,
    help="A gpu model runs anywhere. A cpu model runs only there, but faster.",
)
precision = click.option(
    "--precision", type=click.Choice(["fp32", "fp16", "int8"]), default="fp32", show_default=True
)


def output(what: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=PATH, required=True, help=what)


def stack(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


seed = click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
tiles = stack(
    click.option("--tile", type=SIZE, help="Run large images as tiles of this size, height first."),
    click.option("--overlap", type=COUNT, help="Pixels that tiles share.  [default: a fifth]"),
)
dataset_options = stack(
    click.option("--split", metavar="NAME", help="A list in ImageSets/Main, or a subfolder."),
    click.option("--images", type=PATH, help="Where the images are, if not beside the labels."),
    click.option(
        "--rescale-labels", is_flag=True, help="Scale boxes from the size that their labels state."
    ),
    click.option(
        "--labels-are",
        type=click.Choice(["upright", "stored"]),
        help="Whether photos were labelled after their EXIF rotation, or before it.",
    ),
)
dataset = stack(click.argument("dataset", type=PATH), dataset_options)
_TYPES = {
    "count": COUNT,
    "count or zero": click.IntRange(0, LARGEST),
    "fraction": FRACTION,
    "numbers": NUMBERS,
    "signed numbers": _SIGNED,
    "groups": _GROUPS,
}


def _option_for(setting: dataclasses.Field[Any]) -> Callable[[Any], Any]:
    kind, explanation = setting.metadata["kind"], setting.metadata["help"]
    if kind == "on unless turned off":
        return click.option(option_name(f"no_{setting.name}"), is_flag=True, help=explanation)
    return click.option(option_name(setting.name), type=_TYPES[kind], help=explanation)


source = stack(
    click.option("--arch", metavar="NAME", help="Start from a stock torchvision model's settings."),
    click.option("--config", type=PATH, help="Its detectron2 or MMDetection config, if not found."),
    click.option("--classes", metavar="A,B,C|FILE", help="Names, without the background."),
    click.option("--boxes-only", is_flag=True, help="Leave out any mask or keypoint head."),
    *map(_option_for, dataclasses.fields(Settings)),
    click.option(
        "--weights-key", metavar="KEY", help="Which weights, if a checkpoint has several."
    ),
)


def overrides_from(options: dict[str, Any]) -> Overrides:
    """The settings that the `source` options give, --arch aside."""
    names = vars(Settings())
    given = {name: options[name] for name in names if options.get(name) is not None}
    turned_off = {name: False for name in names if options.get(f"no_{name}")}
    return given | turned_off


def reading_from(options: dict[str, Any], *, with_shapes: bool = False) -> "Reading":
    """Takes the `dataset` options out of `options`."""
    from frcnn.datasets import Reading

    names = ("images", "rescale_labels", "labels_are")
    return Reading(**{name: options.pop(name) for name in names}, with_shapes=with_shapes)


def open_dataset(
    path: Path, split: str | None, options: dict[str, Any], *, with_shapes: bool = False
) -> "Dataset":
    from frcnn.datasets import load_dataset

    return load_dataset(path, split, reading_from(options, with_shapes=with_shapes))


def open_source(name: str, options: dict[str, Any]) -> "Source":
    """Load SOURCE with the `source` options."""
    classes, overrides = class_names(options["classes"]), overrides_from(options)
    require("torchvision", "export")
    from frcnn.sources.load import load_source

    return load_source(
        name,
        overrides,
        arch=options["arch"],
        class_names=classes,
        weights_key=options["weights_key"],
        config=options["config"],
        boxes_only=options["boxes_only"],
    )


def open_detector(
    model: str, device: str, options: dict[str, Any], *, round_as_gpu: bool = False, **more: Any
) -> "Detector":
    """An exported model as it is, or a SOURCE on our PyTorch model."""
    from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
    from frcnn.runtime.detector import Detector
    from frcnn.runtime.model_files import is_model_file, read_model

    if is_model_file(model):
        refuse_source_options(model, options)
        if round_as_gpu:
            return detector_rounding_as_gpu(read_model(model), device)
        return Detector(model, device, max_batch=more.get("max_batch"))
    loaded = open_source(model, options)
    from frcnn.sources.torch_detector import torch_detector

    return torch_detector(loaded.model, device=device, **more)


def files_of(model: str, options: Mapping[str, Any]) -> list[str]:
    """The files that a MODEL or a SOURCE, with its `source` options, may be read from."""
    named = (str(options[name] or "") for name in ("classes", "config"))
    beside = os.path.join(os.path.dirname(model), "config.yaml")
    return [model, f"{model}.json", model.rpartition(":")[0], beside, *named]


def refuse_source_options(model: object, options: dict[str, Any]) -> None:
    given = [name for name, value in options.items() if value is not None and value is not False]
    if given:
        raise FrcnnError(
            f"{option_name(given[0])} is for a PyTorch model, and {model} is exported already."
        )


def class_names(text: str | None) -> list[str] | None:
    """From a list with commas, or from a file with a name on each line."""
    if text is None:
        return None
    if "," in text and not text.endswith((".txt", ".names")):
        names = text.split(",")
    elif Path(text).is_file() or text.endswith((".txt", ".names")):
        names = read_text(text).splitlines()
    else:
        names = [text]
    return [name.strip() for name in names if name.strip()]


def table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        rest = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        click.echo("  ".join([name.ljust(widths[0]), *rest]))


def progress(items: Iterable[Item], total: int | None = None) -> Iterable[Item]:
    """A bar on stderr, if that is a terminal."""
    bar: Iterable[Item] = tqdm(items, total=total, unit=" images", leave=False, disable=None)
    return bar
