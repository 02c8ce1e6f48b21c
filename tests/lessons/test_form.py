"""What every lesson promises a learner who edits it, as far as that can be read from its source."""

import ast
import collections
import re
import symtable

import pytest
from lessons.running import LESSONS, code_cells, read

from labkit.show.style import rank_colour

every_lesson = pytest.mark.parametrize("number", LESSONS)


def python_of(cell):
    return re.sub(r"^%.*", "", cell.source, flags=re.MULTILINE)


def globals_of(source):
    """The notebook's variables that this code sets, and those that it or its functions read."""
    top = symtable.symtable(source, "<cell>", "exec")
    written = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    used, scopes = set(), [top]
    while scopes:
        scope = scopes.pop()
        used |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        scopes += scope.get_children()
    return written, used


@every_lesson
def test_the_first_cell_has_constants_that_later_cells_use(number):
    first, *later = map(python_of, code_cells(read(number)))
    block = first.partition("and run the lesson again.")[2].partition("\n\n")[0]
    constants = re.findall(r"^([A-Z_]+) = [\d\[]", block, flags=re.MULTILINE)
    assert constants
    for name in constants:
        assert any(name in globals_of(source)[1] for source in later), f"Nothing follows {name}."
        assert not any(name in globals_of(source)[0] for source in later), f"{name} is set again."


@every_lesson
def test_every_assert_says_why(number):
    nodes = [node for cell in code_cells(read(number)) for node in ast.walk(ast.parse(python_of(cell)))]
    assert [ast.unparse(node) for node in nodes if isinstance(node, ast.Assert) and node.msg is None] == []


@every_lesson
def test_a_variable_that_passes_between_cells_is_set_by_only_one(number):
    """Or a cell that is run again would read what a later one left there."""
    cells = [globals_of(python_of(cell)) for cell in code_cells(read(number)) if not cell.source.startswith("%%ranks")]
    writers = collections.Counter(name for written, _ in cells for name in written)
    assert {name for written, used in cells for name in used - written if writers[name] > 1} == set()


@every_lesson
def test_prose_follows_every_figure(number):
    cells = read(number).cells
    for cell, following in zip(cells, cells[1:]):
        if any("image/png" in output.get("data", {}) for output in cell.get("outputs", [])):
            assert following.cell_type == "markdown" and not following.source.startswith("#"), cell.source


@pytest.mark.parametrize("number", ["01", "13"])
def test_a_rank_has_the_colour_that_labkit_gives_it(number):
    sources = "\n".join(cell.source for cell in code_cells(read(number)))
    colours = ast.literal_eval(re.search(r"^RANK_COLOURS = (.*)", sources, flags=re.MULTILINE)[1])
    assert colours == [rank_colour(rank) for rank in range(len(colours))]


def test_one_cell_of_lesson_12_sets_the_task_and_no_later_cell_needs_the_example():
    cells = code_cells(read("12"))
    (index,) = [index for index, cell in enumerate(cells) if "your-task" in cell.metadata.get("tags", [])]
    assert [cell for cell in cells if "task" in globals_of(python_of(cell))[0]] == [cells[index]]
    example = set().union(*(globals_of(python_of(cell))[0] for cell in cells[1:index]))
    needed = set().union(*(globals_of(python_of(cell))[1] for cell in cells[index + 1 :]))
    assert example & needed == {"compressed", "distance"}
