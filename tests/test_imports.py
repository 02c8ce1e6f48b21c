"""Imports run one way: down the layers, never in a circle, and into debug/ only through the registry."""

import ast
import graphlib
from pathlib import Path

import torch
from torch.distributed import ProcessGroup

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


def test_no_files_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(TREES)


def test_only_the_public_names_are_imported_from_debug():
    assert {one for one, other in EDGES if part(other) == "debug" and part(one) != "debug"} == {"labkit"}


def test_the_core_imports_show_only_when_asked_to_display():
    core = [module for module in TREES if part(module) in ("watch", "world", "shipping", "training", "debug")]
    assert core and [module for module in core if "show" in map(part, imports(TREES[module].body))] == []


PRIVATE_MEMBERS = {
    name
    for example in (torch.ones(1), torch.ones(1).untyped_storage(), torch.nn.Module(), torch.optim.SGD, ProcessGroup)
    for name in dir(example)
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def torchs_private_names(nodes):
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            yield from (path for path in paths if path.startswith("torch.") and any(map(is_private, path.split("."))))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            is_member = node.attr in PRIVATE_MEMBERS and not text.startswith(f"self.{node.attr}")
            if is_member or text.startswith(("torch.", "dist.", "nn.")):
                yield text


def run_at_import(node):
    """All the nodes but those in the bodies of functions."""
    yield node
    is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
    for child in [*getattr(node, "decorator_list", ()), node.args] if is_function else ast.iter_child_nodes(node):
        yield from run_at_import(child)


def test_torchs_private_names_stand_in_files_that_say_so():
    found = {module: list(torchs_private_names(ast.walk(tree))) for module, tree in TREES.items()}
    assert found["labkit.watch.torch_internals"]
    # The rehearsal is itself a table of stand-ins for torch's names.
    allowed = [module for module in found if module.endswith(".torch_internals") or ".rehearsal" in module]
    assert {module: names for module, names in found.items() if names and module not in allowed} == {}


def test_importing_labkit_needs_none_of_them():
    assert [
        (module, name) for module, tree in TREES.items() for name in torchs_private_names(run_at_import(tree))
    ] == []
