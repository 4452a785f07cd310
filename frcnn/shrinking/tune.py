"""Finds the fastest variant of a model that stays within a loss of AP."""

import itertools
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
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
from frcnn.runtime.backends.cuda.driver import gpu_count
from frcnn.runtime.model_files import onnx_output
from frcnn.shrinking.estimates import Estimator, Trial, Variant, deployed, latency
from frcnn.sources.source import Source

MIN_IMAGES, MOST_IMAGES = 8, 1000
_SCALES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
_PROPOSALS = (500, 300, 200, 150, 100, 50, 25)
_PRECISIONS: dict[Target, tuple[Precision, ...]] = {
    "cpu": ("fp32", "int8"),
    "gpu": ("fp32", "fp16", "int8"),
}
_FINALISTS = 4
_LISTING_MARK = Mark("# The calibration images that frcnn tune chose.")
_LISTING = Kind("a list that frcnn tune wrote", _LISTING_MARK)
_RESAMPLES = 24
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """`baseline` and `choice` are measured on the images that the search did not use.

    `error` is the standard error of the difference between their APs.
    """

    trials: list[Trial]
    baseline: Trial
    choice: Trial
    error: float
    calibration: Path | None


def tune(
    source: Source,
    dataset: Dataset,
    path: StrPath,
    *,
    max_ap_drop: float = 1.0,
    target: Target = "cpu",
    force: bool = False,
) -> Tuning:
    """Search on half of `dataset`, confirm on the other half, and write the winner to `path`."""
    output = onnx_output(path, force)
    listing = Output(output.path.with_suffix(".calibration.txt"), _LISTING, force)
    if len(dataset) < MIN_IMAGES:
        raise FrcnnError(f"{len(dataset)} images are too few to tell: tuning needs {MIN_IMAGES}.")
    if target == "gpu":
        gpu_count()
    dataset = dataset.for_classes(source.model.spec.class_names).split(MOST_IMAGES)[0]
    held_out, search = dataset.split(len(dataset) // 2)
    calibration = spread([sample.path.absolute() for sample in search.samples], 64)
    export = Export(source=source, target=target, calibration=calibration)
    with claim(output, listing, inputs=dataset.files()), tempfile.TemporaryDirectory() as folder:
        trials = list(_search(export, search, max_ap_drop))
        baseline = _confirm(export, trials[0].variant, held_out, best := Path(folder, "same.onnx"))
        choice, file = baseline, Path(folder, "finalist.onnx")
        for finalist in _finalists(trials, search, max_ap_drop):
            try:
                result = _confirm(export, finalist.variant, held_out, file)
            except FrcnnError as refusal:
                log.info("%s", refusal)
                continue
            loss = baseline.ap - result.ap
            if loss <= max_ap_drop and result.ms < baseline.ms:
                choice, best = result, file
                break
            log.info("It lost %.2f AP on the held-out images, in %.1f ms.", loss, result.ms)
        is_int8 = choice.variant.precision == "int8"
        if is_int8:
            listing.write("".join(f"{x}\n" for x in (_LISTING_MARK.text, *calibration)).encode())
        output.write(best.read_bytes())
    error = _standard_error(held_out, baseline, choice)
    return Tuning(trials, baseline, choice, error, listing.path if is_int8 else None)


def _search(export: Export, data: Dataset, budget: float) -> Iterator[Trial]:
    """Every variant worth trying. The first is the model as it is."""
    estimator, spec = Estimator(export, data), export.source.model.spec
    counts = [spec.proposals.top_n, *(n for n in _PROPOSALS if n < spec.proposals.top_n)]
    baseline = None
    for levels, precision in itertools.product(_levels(export.source), _PRECISIONS[export.target]):
        variant = Variant(precision, levels)
        try:
            graph = estimator.graph(variant)
        except FrcnnError:
            if baseline is None:
                raise
            return
        for sizes in _sizes(spec):
            trials = estimator.trials(graph, variant, sizes, counts)
            yield from trials
            baseline = baseline or trials[0]
            loss = baseline.ap - trials[0].ap
            log.info("%s: %.1f ms, AP %+.2f", trials[0].variant.options(), trials[0].ms, -loss)
            if loss > 2 * budget and not sizes and precision == "fp32":
                return  # The data needs the level that was dropped, and fewer can only do worse.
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
    with deployed(file, export.target) as detector:
        found = detector.predict_batch([sample.path for sample in data.samples])
        return Trial(
            variant, latency(detector, data), average_precision(data.samples, found), found
        )


def _finalists(trials: list[Trial], data: Dataset, budget: float) -> Iterator[Trial]:
    """Each is clearly slower than the last, whose near twins would fail for the same reason."""
    slower_than = 0.0
    for _ in range(_FINALISTS):
        finalist = _fastest_safe(trials, data, budget, slower_than)
        if finalist is None:
            return
        yield finalist
        slower_than = 1.15 * finalist.ms


def _fastest_safe(
    trials: list[Trial], data: Dataset, budget: float, slower_than: float
) -> Trial | None:
    """The fastest of many trials is partly the luckiest, so its loss must leave room for error."""
    baseline = trials[0]
    for trial in sorted(trials[1:], key=lambda trial: trial.ms):
        loss = baseline.ap - trial.ap
        in_range = slower_than < trial.ms < baseline.ms and loss <= budget
        if in_range and loss + _standard_error(data, baseline, trial) <= budget:
            # A few percent of the time is not worth any AP.
            twins = (t for t in trials if trial.ms <= t.ms <= min(1.07 * trial.ms, baseline.ms))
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
