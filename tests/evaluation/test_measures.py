import json
from pathlib import Path

import numpy as np
import pytest
from faster_coco_eval import COCOeval_faster
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn import Detections
from frcnn.datasets import Dataset, Sample
from frcnn.evaluation.accuracy import average_precision, measure_accuracy
from frcnn.evaluation.agreement import RULES, Agreement, compare
from frcnn.evaluation.plots import chart_output, plot_precision_recall
from tests.helpers import STORED, STORED_ONNX, random_boxes, run

NAMES = ("a", "b", "c")


def found(boxes, scores, labels=None):
    labels = np.ones(len(scores), np.int64) if labels is None else np.int64(labels)
    return Detections(
        np.float32(boxes).reshape(-1, 4), np.float32(scores), labels, (500, 500), NAMES
    )


def sample(boxes, labels, ignored=None):
    ignored = np.zeros(len(boxes), bool) if ignored is None else ignored
    return Sample(
        Path(), (500, 500), boxes, np.int64(labels), ignored, (boxes[:, 2:] - boxes[:, :2]).prod(1)
    )


A, B, C = [0, 0, 100, 100], [200, 0, 300, 100], [0, 200, 100, 300]


@pytest.mark.parametrize(
    ("expected", "ours", "precision", "counts"),
    [
        (found([A, B], [0.9, 0.8]), found([B, A], [0.8, 0.9]), "fp32", (2, 2)),
        (found([A], [0.9]), found([A, A], [0.9, 0.9]), "fp32", (1, 2)),
        (found([A], [0.9]), found([A], [0.9], [2]), "fp32", (0, 1)),
        (found([A], [0.9]), found([A], [0.902]), "fp32", (0, 1)),
        (found([A], [0.9]), found([[0, 0, 100, 98]], [0.9]), "fp32", (0, 1)),
        (found([A, B, C], [0.51, 0.3, 0.2]), found([A, B], [0.49, 0.3]), "fp16", (1, 1)),
        (found([A], [0.6]), found([], []), "int8", (0, 1)),
    ],
)
def test_pairing(expected, ours, precision, counts):
    result = compare(expected, ours, RULES[precision])
    assert (result.pairs, result.counted) == counts


def test_no_detections_prove_nothing():
    agreement = Agreement(RULES["fp32"])
    agreement.add("blank", found([], []), found([], []))
    assert not agreement.holds


def test_ap_equals_pycocotools():
    rng, samples, results, truths, answers = np.random.default_rng(0), [], [], [], []
    for image in range(30):
        count = rng.integers(8)
        boxes, labels = random_boxes(rng, count, 300), rng.integers(1, 4, count)
        samples.append(sample(boxes, labels, rng.random(count) < 0.1))
        guesses = np.vstack([boxes * rng.normal(1, 0.02, boxes.shape), random_boxes(rng, 3)])
        results.append(found(guesses, np.sort(rng.random(count + 3))[::-1], [*labels, 1, 2, 3]))

        def annotation(box, label, image=image):
            xywh = [*box[:2], box[2] - box[0], box[3] - box[1]]
            return {
                "image_id": image,
                "category_id": int(label),
                "bbox": xywh,
                "area": xywh[2] * xywh[3],
            }

        for box, label, crowd in zip(boxes.tolist(), labels, samples[-1].ignored, strict=True):
            truths.append(annotation(box, label) | {"id": len(truths) + 1, "iscrowd": int(crowd)})
        rows = zip(results[-1].boxes.tolist(), results[-1].labels, results[-1].scores, strict=True)
        answers += [annotation(box, label) | {"score": score} for box, label, score in rows]
    truth = COCO()
    truth.dataset = {"info": {}, "images": [{"id": i} for i in range(30)], "annotations": truths}
    truth.dataset["categories"] = [{"id": i} for i in (1, 2, 3)]
    truth.createIndex()
    evaluator = COCOeval(truth, truth.loadRes(answers), "bbox")
    for step in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
        step()
    report = measure_accuracy(Dataset(tuple(samples), NAMES), results)
    assert list(report.ap.values()) == pytest.approx(100 * evaluator.stats[:6])
    assert np.mean(list(report.per_class.values())) == pytest.approx(report.ap["AP"])


def test_the_best_f1_and_its_threshold():
    data = Dataset((sample(np.float32([A, B, C]), [1, 1, 1]),), NAMES)
    best = measure_accuracy(
        data, [found([A, A, B, [400] * 2 + [450] * 2], [0.9, 0.8, 0.7, 0.6])]
    ).best
    assert (best.conf, best.f1, best.recall) == pytest.approx((0.7, 2 / 3, 2 / 3))
    assert measure_accuracy(data, [found([], [])]).ap["AP"] == 0


def test_cocos_cap_is_reported_and_can_be_raised():
    boxes = np.float32([[3 * i, 0, 3 * i + 2, 9] for i in range(150)])
    data, results = (
        Dataset((sample(boxes, [1] * 150),), NAMES),
        [found(boxes, np.linspace(1, 0.5, 150))],
    )
    capped, whole = measure_accuracy(data, results), measure_accuracy(data, results, 150)
    assert (capped.capped, round(capped.ap["AP"])) == (1, 66)
    assert (whole.capped, whole.ap["AP"]) == (0, pytest.approx(100))


def test_eval_gives_an_export_and_its_source_the_same_ap(belt_voc, tmp_path):
    exported, source = (
        json.loads(run("eval", m, belt_voc, "--json").stdout) for m in (STORED_ONNX, "demo")
    )
    assert exported["AP50"] > 95
    assert exported["AP"] == pytest.approx(source["AP"], abs=0.01)
    assert list(exported["per_class"]) == ["washer", "nut", "bolt"]
    printed = run("eval", STORED_ONNX, belt_voc, "--plot", tmp_path / "pr.png", "--max-dets", 1)
    assert "best F1" in printed.stdout
    assert "--max-dets raises it" in printed.stderr
    assert (tmp_path / "pr.png").exists()


def test_benchmark_reports_and_compares(photos, tmp_path):
    report = json.loads(
        run("benchmark", "demo", "--json", "--seconds", 0.1, "--max-batch", 2).stdout
    )
    assert report["backend"].startswith("torch")
    assert report["latency_ms"]["p50"] <= report["latency_ms"]["p95"] <= report["latency_ms"]["p99"]
    assert {"preprocess", "network"} <= set(report["stages_ms"])
    assert list(report["images_per_s_by_batch"]) == ["1", "2"]
    plot = tmp_path / "speed.png"
    table = run(
        "benchmark", STORED_ONNX, STORED_ONNX, photos, "--seconds", 0.1, "--plot", plot
    ).stdout
    assert table.count("onnxruntime") == 2
    assert plot.exists()


def test_memory_does_not_grow_with_images_times_classes(monkeypatch):
    rng, cells = np.random.default_rng(0), []
    samples = tuple(sample(random_boxes(rng, 2), rng.integers(1, 100, 2)) for _ in range(200))
    results = [found(s.boxes, [0.9, 0.8], s.labels) for s in samples]

    def counting(truth, *more, **options):
        cells.append(len(truth.imgs) * len(truth.cats))
        return COCOeval_faster(truth, *more, **options)

    monkeypatch.setattr("frcnn.evaluation.accuracy.COCOeval_faster", counting)
    assert average_precision(samples, results) == pytest.approx(100)
    assert sum(cells) <= 400


@pytest.mark.parametrize("given", ["washer,nut,bolt", "nut,washer,bolt", "bolt,washer,nut"])
def test_eval_names_the_order_of_classes_that_fits(belt_voc, given):
    message = run("eval", "demo", belt_voc, "--classes", given).stderr
    assert ("--classes washer,nut,bolt" in message) == (given != "washer,nut,bolt")


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf", ".jpg"])
def test_a_chart_replaces_a_chart_and_no_other_file(tmp_path, suffix):
    for _ in range(2):
        plot_precision_recall(chart_output(path := tmp_path / f"c{suffix}"), {"a": np.ones(101)})
    path.write_bytes((STORED / "belt.png").read_bytes())
    assert "--force" in run("benchmark", STORED_ONNX, "--plot", path, code=1).stderr
