"""Renews the recorded answers from the real frameworks: `python -m tests.frameworks.record`."""

import shutil
import tempfile
from pathlib import Path

from tests.frameworks.cases import FRAMEWORKS, KINDS, RECORDED, ask, config_of, write_images


def record(framework, folder):
    """Writes each case's files to a folder of its name."""
    images, cases = write_images(folder), [f"{framework}-{kind}" for kind in KINDS]
    jobs = [{"config": config_of(x), "images": images, "folder": folder / x} for x in cases]
    ask(framework, jobs, folder)
    return cases


def main():
    with tempfile.TemporaryDirectory() as folder:
        for framework in FRAMEWORKS:
            for case in record(framework, Path(folder)):
                for name in ("answers.jsonl", "shapes.txt"):
                    shutil.copy(Path(folder, case, name), RECORDED / case)


if __name__ == "__main__":
    main()
