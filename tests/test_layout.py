import ast

from tests.helpers import ROOT

LAYERS = ["runtime", "datasets", "models", "evaluation", "export", "training", "cli"]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_those_before_it():
    for i, layer in enumerate(LAYERS):
        later = tuple(f"frcnn.{name}." for name in LAYERS[i + 1 :])
        for file in (ROOT / "frcnn" / layer).rglob("*.py"):
            assert not [name for name in imports(file) if f"{name}.".startswith(later)], file


def test_what_runs_on_the_edge_never_names_torch():
    for layer in ("runtime", "datasets", "evaluation"):
        for file in (ROOT / "frcnn" / layer).rglob("*.py"):
            assert not [name for name in imports(file) if name.startswith("torch")], file
