import ast
import graphlib
import re

from tests.helpers import ROOT

LAYERS = (
    "core media runtime datasets evaluation models sources export training shrinking jobs cli"
).split()
MODULES = {
    file.relative_to(ROOT).with_suffix("").parts: file.read_text()
    for file in ROOT.glob("frcnn/**/*.py")
}


def imports(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(code):
    """The module of ours that each import is from."""
    for parts in (tuple(name.split(".")) for name in imports(code) if name.startswith("frcnn.")):
        candidates = (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
        yield next(module for module in candidates if module in MODULES)


def test_a_package_imports_only_those_before_it():
    assert {module[1] for module in MODULES if len(module) > 2} == set(LAYERS)
    for module, code in MODULES.items():
        if module[1] in LAYERS:
            allowed = LAYERS[: LAYERS.index(module[1]) + 1]
            assert all(other[1] in allowed for other in own_imports(code)), module


def test_no_package_has_a_cycle_among_its_modules_and_subpackages():
    graph = graphlib.TopologicalSorter()
    for module, code in MODULES.items():
        for other in own_imports(code):
            depth = next(n for n in range(1, 9) if module[:n] != other[:n])
            graph.add(module[:depth], other[:depth])
    assert len(list(graph.static_order())) > 50


def test_what_runs_on_the_edge_never_names_torch():
    for module, code in MODULES.items():
        if module[1] in (*LAYERS[: LAYERS.index("models")], "jobs", "cli"):
            assert not [name for name in imports(code) if name.startswith("torch")], module


def test_only_sources_know_torchvisions_detector():
    for module, code in MODULES.items():
        names = [x for x in imports(code) if x.startswith("torchvision.models.detection")]
        # One head's columns are reordered for speed, so it is recognised by its class.
        assert module[1] == "sources" or all(x.endswith(".TwoMLPHead") for x in names), module


def test_no_model_is_typed_any():
    for module, code in MODULES.items():
        assert not re.search(r"\b(model|source|init|backbone): Any\b", code), module
