"""`frcnn verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from frcnn.cli import options
from frcnn.core.outputs import check_outputs
from frcnn.core.settings import as_options

if TYPE_CHECKING:
    from frcnn.core.detections import Detections
    from frcnn.core.spec import Precision


@click.command("verify")
@click.argument("source", metavar="SOURCE|ANSWERS")
@click.argument("model")
@click.argument("images", type=options.PATH, nargs=-1, required=True)
@click.option("--dataset", type=options.PATH, help="The COCO file whose ids the ANSWERS use.")
@options.device
@click.option(
    "--draw", type=options.PATH, metavar="DIR", help="Draw the worst: SOURCE left, MODEL right."
)
@click.option("--worst", type=options.COUNT, default=5, show_default=True, help="Images to show.")
@options.force
@options.source
def command(
    source: str,
    model: str,
    images: tuple[Path, ...],
    dataset: Path | None,
    device: str,
    draw: Path | None,
    worst: int,
    force: bool,
    **source_options: Any,
) -> None:
    """Compare a model's detections with PyTorch's, and exit with 1 unless they match.

    SOURCE is what was exported, or an ONNX file to compare with, which needs no PyTorch.

    ANSWERS is a .jsonl or .json file of the detections that the model gave where it was trained.
    If they differ, this looks for the options that would match. MODEL may then be a checkpoint.
    """
    from frcnn.evaluation.agreement import (
        RULES,
        Predictor,
        bounds_report,
        draw_comparison,
        measure_agreement,
    )
    from frcnn.evaluation.answers import Answers, is_answers_file
    from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
    from frcnn.jobs.tasks import picture_outputs
    from frcnn.media.drawing import save_picture
    from frcnn.media.inputs import find_images
    from frcnn.media.origins import Origin
    from frcnn.runtime.model_files import is_engine, is_model_file, read_model

    has_answers, caution = is_answers_file(source), None
    if dataset and not has_answers:
        raise click.UsageError("--dataset is for ANSWERS that are COCO results.")
    files = list(dict.fromkeys(find_images(images, skip=draw)))
    origins = [Origin("file", str(file), str(file)) for file in files]
    pictures = dict(zip(files, picture_outputs(origins, draw, force), strict=True)) if draw else {}
    check_outputs(pictures.values(), files)
    if has_answers:
        opened = options.open_detector(model, device, source_options, round_as_gpu=True)
    else:
        opened = detector_rounding_as_gpu(read_model(model), device)
    with opened as candidate:
        precisions = {candidate.spec.precision}
        reference: Predictor
        if has_answers:
            reference = Answers(Path(source), files, candidate.spec.class_names, dataset)
        elif is_model_file(source):
            options.refuse_source_options(source, source_options)
            where = device if is_engine(source) else "cpu"
            reference = other = detector_rounding_as_gpu(read_model(source), where)
            precisions.add(other.spec.precision)
        else:
            loaded = options.open_source(source, source_options)
            reference, caution = loaded.reference, loaded.caution
        lowest = max(precisions, key=list(RULES).index)
        agreement = measure_agreement(
            reference, candidate, options.progress(files), lowest, keep=worst
        )
    click.echo(f"{agreement.summary()}, by the {lowest} rule, on {candidate.backend.name}.")
    bounds = bounds_report(candidate, agreement.images)
    for line in filter(None, [*agreement.details(), bounds, caution]):
        click.echo(line)
    if draw:
        for image, comparison in agreement.worst:
            save_picture(
                draw_comparison(image, comparison, [Path(x).name for x in (source, model)]),
                pictures[image],
            )
        click.echo(f"The pictures are in {draw}.", err=True)
    if has_answers and agreement.share is not None and not agreement.holds:
        answers = {file: reference.predict(file) for file in files}
        click.echo(_diagnose(model, source_options, answers, lowest))
    if not agreement.holds:
        raise SystemExit(1)


def _diagnose(
    model: str,
    source_options: dict[str, Any],
    answers: dict[Path, "Detections"],
    precision: "Precision",
) -> str:
    from frcnn.evaluation.onnx_variants import OnnxVariants
    from frcnn.evaluation.suspects import find_settings
    from frcnn.runtime.model_files import is_engine, is_model_file, read_onnx

    if is_engine(model):
        return "To find the options that would match, run this with the engine's ONNX file."
    if is_model_file(model) and read_onnx(model).spec.standalone:
        return "To find the options that would match, run this with the checkpoint as MODEL."
    click.echo("Trying other input sizes, normalisations, anchors and eps...", err=True)
    if is_model_file(model):
        variants = OnnxVariants(read_onnx(model))
        found = find_settings(variants.settings, variants, answers, precision)
    else:
        loaded = options.open_source(model, source_options)
        settings = loaded.model.design.settings
        found = find_settings(
            settings, lambda x: loaded.with_settings(x).reference, answers, precision
        )
    if found:
        return f"They match if it is exported with: {as_options(found)}"
    if is_model_file(model):
        return (
            "None of the usual sizes, normalisations and anchors matches. An export's --norm-eps "
            "cannot be changed: to try that too, run this with the checkpoint and its options as "
            "MODEL."
        )
    return "None of the usual settings matches: compare the options with the training script."
