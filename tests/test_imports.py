"""Imports run one way: down the layers, never in a circle, and into debug/ only through the registry."""

import ast
from pathlib import Path

import labkit

PACKAGE = Path(labkit.__file__).parent
LAYERS = [
    {"common"},
    {"show"},
    {"watch"},
    {"network"},
    {"shipping", "world"},
    {"training"},
    {"strategies", "tasks"},
    {"api"},
    {"debug", "magics", "widgets", "workshop"},
    {"cli"},
    {"", "__main__"},
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imports(nodes):
    """The modules of labkit that these statements import. The course's exercises are no part of the package."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            if node.module in TREES:
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in TREES else node.module for name in names)


GRAPH = {module: set(imports(ast.walk(tree))) for module, tree in TREES.items()}  # in functions and for types too
EDGES = [(module, imported) for module, all_imported in GRAPH.items() for imported in all_imported]


def part(module):
    return f"{module}.".split(".")[1]


def test_nothing_imports_from_a_higher_layer():
    assert len(EDGES) > 100
    assert [(one, other) for one, other in EDGES if HEIGHT[part(other)] > HEIGHT[part(one)]] == []


def test_only_the_public_names_are_imported_from_debug():
    assert {one for one, other in EDGES if part(other) == "debug" and part(one) != "debug"} == {"labkit"}


def test_the_core_imports_show_only_when_asked_to_display():
    core = [module for module in TREES if part(module) in ("watch", "world", "shipping", "training", "debug")]
    assert core and [module for module in core if "show" in map(part, imports(TREES[module].body))] == []
