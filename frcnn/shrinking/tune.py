"""Finds the fastest variant of a model that stays within a loss of AP."""

import itertools
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.outputs import Kind, Mark, Output, claim
from frcnn.core.settings import Overrides
from frcnn.core.spec import ModelSpec, Precision, Target
from frcnn.datasets import Dataset
from frcnn.evaluation.accuracy import average_precision
from frcnn.export.onnx_file import export_onnx
from frcnn.export.stages import Export
from frcnn.media.inputs import spread
from frcnn.runtime.model_files import onnx_output
from frcnn.shrinking.estimates import Estimator, Trial, Variant
from frcnn.shrinking.meters import Clock, meter_for
from frcnn.shrinking.plan import Plan
from frcnn.shrinking.slim import MIN_SLIM_IMAGES, slim
from frcnn.sources.checkpoints import CHECKPOINT
from frcnn.sources.load import load_source
from frcnn.sources.source import Source
from frcnn.training.state import RunFiles

MIN_IMAGES, MOST_IMAGES = 8, 1000
_SCALES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
_PROPOSALS = (500, 300, 200, 150, 100, 50, 25)
_PRECISIONS: dict[Target, tuple[Precision, ...]] = {
    "cpu": ("fp32", "int8"),
    "gpu": ("fp32", "fp16", "int8"),
}
_FINALISTS = 4
_FIRST_FACTOR, _SLIM_STEPS = 5.0, Plan.steps
_LISTING_MARK = Mark("# The calibration images that frcnn tune chose.")
_LISTING = Kind("a list that frcnn tune wrote", _LISTING_MARK)
_RESAMPLES = 24
Exports = dict[float | None, Export]
"""By the factor that their model was slimmed by."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """`baseline` and `choice` are measured on the images that the search did not use.

    `error` is the standard error of the difference between their APs. `calibration` and
    `checkpoint` are the files, beside the output, that an export of the choice needs.
    """

    trials: list[Trial]
    baseline: Trial
    choice: Trial
    error: float
    unit: str
    calibration: Path | None
    checkpoint: Path | None


def tune(
    source: Source,
    dataset: Dataset,
    path: StrPath,
    *,
    max_ap_drop: float = 1.0,
    target: Target = "cpu",
    slim_on: Sequence[Path] | None = None,
    force: bool = False,
) -> Tuning:
    """Search on half of `dataset`, confirm on the other half, and write the winner to `path`.

    With `slim_on`, even if it is empty, it also slims the model on those images and the search's.
    """
    output = onnx_output(path, force)
    listing = Output(output.path.with_suffix(".calibration.txt"), _LISTING, force)
    checkpoint = None
    if slim_on is not None:
        checkpoint = Output(output.path.with_suffix(".slim.safetensors"), CHECKPOINT, force)
    if len(dataset) < MIN_IMAGES:
        raise FrcnnError(f"{len(dataset)} images are too few to tell: tuning needs {MIN_IMAGES}.")
    dataset = dataset.for_classes(source.model.spec.class_names).split(MOST_IMAGES)[0]
    held_out, search = dataset.split(len(dataset) // 2)
    calibration = spread([sample.path.absolute() for sample in search.samples], 64)
    exports: Exports = {None: Export(source=source, target=target, calibration=calibration)}
    meter = meter_for(target, search)

    with (
        claim(output, listing, checkpoint, inputs=dataset.files()),
        tempfile.TemporaryDirectory() as scratch,
    ):
        folder, slim_images = Path(scratch), _images_to_slim_on(slim_on, search, held_out)
        trials = list(_search(exports[None], search, max_ap_drop, meter))
        if slim_images:
            trials += _search_slimmed(exports, slim_images, folder, search, max_ap_drop, trials[0])
        baseline, choice = _choose(exports, trials, search, held_out, max_ap_drop, folder)
        is_int8, factor = choice.variant.precision == "int8", choice.variant.slim_factor
        if is_int8:
            listing.write("".join(f"{x}\n" for x in (_LISTING_MARK.text, *calibration)).encode())
        if checkpoint and factor:
            checkpoint.write((folder / f"{factor}.safetensors").read_bytes())
        output.write(
            (folder / ("same.onnx" if choice is baseline else "finalist.onnx")).read_bytes()
        )
    error = _standard_error(held_out, baseline, choice)
    beside = listing.path if is_int8 else None, checkpoint.path if checkpoint and factor else None
    return Tuning(trials, baseline, choice, error, meter.unit, *beside)


def _choose(
    exports: Exports,
    trials: list[Trial],
    search: Dataset,
    held_out: Dataset,
    budget: float,
    folder: Path,
) -> tuple[Trial, Trial]:
    """The model as it is, and the first finalist that holds up, both on the held-out images."""
    baseline = _confirm(exports[None], trials[0].variant, held_out, folder / "same.onnx")
    for finalist in _finalists(trials, search, budget):
        export = exports[finalist.variant.slim_factor]
        try:
            result = _confirm(export, finalist.variant, held_out, folder / "finalist.onnx")
        except FrcnnError as refusal:
            log.info("%s", refusal)
            continue
        if baseline.ap - result.ap <= budget and result.cost < baseline.cost:
            return baseline, result
        log.info("It lost %.2f AP on the held-out images.", baseline.ap - result.ap)
    return baseline, baseline


def _images_to_slim_on(
    more: Sequence[Path] | None, search: Dataset, held_out: Dataset
) -> list[Path]:
    """Never the held-out ones, which are the proof."""
    if more is None:
        return []
    unseen = {sample.path.resolve() for sample in held_out.samples}
    images = {x.resolve() for x in (*more, *(sample.path for sample in search.samples))} - unseen
    if len(images) < MIN_SLIM_IMAGES:
        raise FrcnnError(
            f"--slim needs {MIN_SLIM_IMAGES} images besides the held-out ones, and has "
            f"{len(images)}: add unlabelled ones with --slim-images."
        )
    return sorted(images)


def _search_slimmed(
    exports: Exports,
    images: list[Path],
    folder: Path,
    data: Dataset,
    budget: float,
    baseline: Trial,
) -> Iterator[Trial]:
    """Slims once, and then twice as hard if that kept within the budget, or else half as hard.

    Each slimmed model is added to `exports`, and its checkpoint is written in `folder`.
    """
    original, factor = exports[None], _FIRST_FACTOR
    for _ in range(2):
        log.info("Slimming %g times", factor)
        try:
            files, plan = (
                RunFiles(folder / f"{factor}.safetensors"),
                Plan(factor=factor, steps=_SLIM_STEPS),
            )
            slim(original.source.model, images, files, plan)
        except FrcnnError as refusal:
            log.info("%s", refusal)
            factor /= 2
            continue
        exports[factor] = replace(original, source=load_source(str(files.output.path)))
        meter = meter_for(original.target, data)
        trials = list(_search(exports[factor], data, budget, meter, factor, baseline))
        yield from trials
        factor *= 2 if baseline.ap - trials[0].ap <= budget else 0.5


def _search(
    export: Export,
    data: Dataset,
    budget: float,
    meter: Clock,
    slim_factor: float | None = None,
    baseline: Trial | None = None,
) -> Iterator[Trial]:
    """Every variant of `export`'s model that is worth trying. The first is the model as it is."""
    estimator, spec = Estimator(export, data, meter), export.source.model.spec
    counts = [spec.proposals.top_n, *(n for n in _PROPOSALS if n < spec.proposals.top_n)]
    for levels, precision in itertools.product(_levels(export.source), _PRECISIONS[export.target]):
        variant = Variant(precision, levels, slim_factor)
        try:
            graph = estimator.graph(variant)
        except FrcnnError:
            if not levels and precision == "fp32":
                raise
            return
        for sizes in _sizes(spec):
            whole, *fewer = estimator.trials(graph, variant, sizes, counts)
            yield from (whole, *fewer)
            baseline = baseline or whole
            loss = baseline.ap - whole.ap
            log.info(
                "%s: %.1f %s, AP %+.2f", whole.variant.options(), whole.cost, meter.unit, -loss
            )
            if loss > 2 * budget and not sizes and precision == "fp32":
                return  # It has lost too much already, and fewer levels can only do worse.
            if loss > 2 * budget:
                break


def _levels(source: Source) -> Iterator[Overrides]:
    """The model's own feature maps, and then without the finest one or two."""
    yield {}
    already = source.model.design.settings.drop_levels or 0
    for count in range(1, min(source.model.spec.levels, 3)):
        yield {"drop_levels": already + count}


def _sizes(spec: ModelSpec) -> Iterator[Overrides]:
    """The model's own, and then smaller ones whose short side needs no padding."""
    yield {}
    transform = spec.transform
    short, long, step = transform.min_size, transform.max_size, transform.size_divisible
    if short and not transform.fixed_size:
        for side in dict.fromkeys(round(short * scale / step) * step for scale in _SCALES):
            if 64 <= side < short:
                yield {"min_size": side, "max_size": round(long * side / short)}


def _confirm(export: Export, variant: Variant, data: Dataset, file: Path) -> Trial:
    """Export the variant to `file` with every check, and measure it there."""
    log.info("Confirming %s", variant.options())
    source, precision = export.source.with_settings(variant.overrides), variant.precision
    images = export.calibration if precision == "int8" else None
    export_onnx(source, file, precision=precision, target=export.target, calibration=images)
    meter = meter_for(export.target, data)
    with meter.open(file) as detector:
        found = detector.predict_batch([sample.path for sample in data.samples])
        cost = meter.cost(detector, source.model, {})
    return Trial(variant, cost, average_precision(data.samples, found), found)


def _finalists(trials: list[Trial], data: Dataset, budget: float) -> Iterator[Trial]:
    """Each is clearly slower than the last, whose near twins would fail for the same reason."""
    slower_than = 0.0
    for _ in range(_FINALISTS):
        finalist = _fastest_safe(trials, data, budget, slower_than)
        if finalist is None:
            return
        yield finalist
        slower_than = 1.15 * finalist.cost


def _fastest_safe(
    trials: list[Trial], data: Dataset, budget: float, slower_than: float
) -> Trial | None:
    """The fastest of many trials is partly the luckiest, so its loss must leave room for error."""
    baseline = trials[0]
    for trial in sorted(trials[1:], key=lambda trial: trial.cost):
        loss = baseline.ap - trial.ap
        in_range = slower_than < trial.cost < baseline.cost and loss <= budget
        if in_range and loss + _standard_error(data, baseline, trial) <= budget:
            # A few percent of the time is not worth any AP.
            twins = (
                t for t in trials if trial.cost <= t.cost <= min(1.07 * trial.cost, baseline.cost)
            )
            return max(twins, key=lambda twin: twin.ap)
    return None


def _standard_error(data: Dataset, a: Trial, b: Trial) -> float:
    """Of the difference in AP, by resampling the images."""
    rng, differences = np.random.default_rng(0), []
    for chosen in rng.integers(len(data), size=(_RESAMPLES, len(data))).tolist():
        samples = [data.samples[i] for i in chosen]
        if any((~sample.ignored).any() for sample in samples):
            first, second = (
                average_precision(samples, [t.found[i] for i in chosen]) for t in (a, b)
            )
            differences.append(first - second)
    return float(np.std(differences))
