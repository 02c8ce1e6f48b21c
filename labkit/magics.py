"""`%%ranks`: run a cell on the live ranks of a World."""

import argparse
import ast
import contextlib
import dataclasses
import re
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from labkit.common.notices import notice
from labkit.common.words import counted, name_ranks
from labkit.shipping import take
from labkit.watch.findings import Finding
from labkit.world import relay
from labkit.world.api import KEPT, World, newest_world
from labkit.world.cells import NO_KEYBOARD, run_cell
from labkit.world.result import conclude, expect

_USAGE = (
    "%%ranks takes rank numbers such as 0,2, and then --take, --timeout, --expect and --result. "
    "To choose how many ranks there are, run `world = labkit.World(ranks=4)` first."
)


@magics_class
class RanksMagics(Magics):
    shell: Any
    _own_world: World | None = None
    _last_ranks = 0  # in the last cell's world

    @magic_arguments()
    @argument("on", nargs="*", metavar="RANK", help="run on these ranks only, such as 0 or 0,2")
    @argument("--take", nargs="+", default=[], metavar="NAME", help="give the ranks these variables of the notebook")
    @argument("--timeout", type=float, metavar="SECONDS", help="stop the cell after this long")
    @argument("--expect", metavar="KIND", help="as labkit.expect: show a failure of this kind and go on")
    @argument("--result", metavar="NAME", help="store the Result, with its calls and timeline, under this name")
    @no_var_expand
    @cell_magic
    def ranks(self, line: str, cell: str) -> None:
        """Run this cell on the ranks of the newest open labkit.World. If there is none, start one with 2 ranks."""
        try:
            options = parse_argstring(self.ranks, line.partition("#")[0])
        except UsageError as error:
            raise UsageError(f"{error}. {_USAGE}") from None
        try:
            self._run(options, *self._compile(line, cell))
        except (TypeError, ValueError) as error:  # the cell's own errors arrive as a WorldError
            raise UsageError(" ".join(str(error).splitlines())) from None
        except AssertionError as error:  # what was expected did not happen, and labkit's frames would not say why
            report = [f"AssertionError: {error}"]
            vars(error)["_render_traceback_"] = lambda: report
            raise

    def _run(self, options: argparse.Namespace, statements: CodeType, last_expression: CodeType | None) -> None:
        on = _chosen_ranks(options.on)
        taken = self._take(options.take)
        if options.result and not options.result.isidentifier():
            raise UsageError(f"--result takes the name of a variable, such as `result`; got {options.result!r}.")
        with expect(options.expect) if options.expect else contextlib.nullcontext():
            world, news = self._world()
            taken = take(taken, on or range(world.ranks), world._cache)
            result, failure = world._perform(run_cell, (statements, last_expression, taken), on, options.timeout)
            for rank, values in zip(on or range(world.ranks), result.values):
                for shown in values or []:
                    relay.show(rank, *shown)
            result.values = [None] * len(result.values)
            if failure and NO_KEYBOARD in failure.summary and KEPT in failure.hint:
                raise UsageError(NO_KEYBOARD)
            if failure and news:
                failure = result.findings[0] = dataclasses.replace(failure, hint=failure.hint.replace(KEPT, news))
            if failure:
                failure = result.findings[0] = self._with_advice_to_take(failure)
            if options.result:
                self.shell.user_ns[options.result] = result
            conclude(result, failure)

    def _with_advice_to_take(self, failure: Finding) -> Finding:
        missing = re.search(r"raised NameError: name '(\w+)'", failure.summary)
        if not missing or missing[1] not in self.shell.user_ns:
            return failure
        name = missing[1]
        advice = f"The notebook has {name}, and the ranks do not. Import it in this cell, or use %%ranks --take {name}."
        return dataclasses.replace(failure, hint=f"{advice}\n{failure.hint}")

    def _world(self) -> tuple[World, str]:
        """With what to say about the ranks' variables, if they are not those of the last cell's world."""
        world = newest_world()
        news = ""
        if world is None:
            world = self._own_world = World()
            if isinstance(self.shell.user_ns.get("world", world), World):
                self.shell.user_ns["world"] = world
            news = "This cell ran on a new world. Ranks need their own imports; --take gives them a variable."
            if self._last_ranks:
                news = "This cell ran on a new world: the variables of the closed one are gone."
                notice(
                    f"the world of {counted(self._last_ranks, 'rank')} was closed, so this cell starts an empty one "
                    f"of {world.ranks}. To go on as before, run the cells again from the one that made the world."
                )
        self._last_ranks = world.ranks
        return world, news

    def _take(self, words: list[str]) -> dict[str, Any]:
        try:
            return {name: self.shell.user_ns[name] for name in _items(words)}
        except KeyError as name:
            raise UsageError(f"--take: the notebook has no variable {name}. Put rank numbers before --take.") from None

    def _compile(self, line: str, cell: str) -> tuple[CodeType, CodeType | None]:
        source = f"\n{cell}"  # the magic's own line counts, as it does in the editor
        number = len(self.shell.history_manager.input_hist_raw) - 1  # execution_count may be one ahead
        filename = self.shell.compile.cache(source, number, raw_code=f"%%ranks {line}{source} ")
        try:
            body: list[Any] = ast.parse(source, filename).body
            last_expression = None
            if body and isinstance(body[-1], ast.Expr) and not cell.rstrip().endswith(";"):
                last_expression = compile(ast.Expression(body.pop().value), filename, "eval")
            return compile(ast.Module(body, []), filename, "exec"), last_expression
        except SyntaxError as error:
            advice = _instead_of((error.text or "").strip(), self.shell)
            if not advice:
                self.shell.showsyntaxerror()  # as in a plain cell, without labkit's frames
            raise UsageError(advice or "The ranks ran none of this cell.") from None


def _items(words: list[str]) -> list[str]:
    return " ".join(words).replace(",", " ").split()


def _chosen_ranks(words: list[str]) -> list[int] | None:
    if not all(item.isdecimal() for item in _items(words)):
        raise UsageError(f"Expected rank numbers; got {' '.join(words)!r}. {_USAGE}")
    chosen = sorted(set(map(int, _items(words))))
    size = getattr(newest_world(), "ranks", 2)
    if chosen and chosen[-1] >= size:
        raise UsageError(
            f"This world has {name_ranks(range(size))}, and numbers after %%ranks pick some of those. For more ranks, "
            f"run `world = labkit.World(ranks={max(chosen[-1], size + 1)})` first, and then a plain %%ranks."
        )
    return chosen or None


def _instead_of(line: str, shell: Any) -> str | None:
    """What to do instead of a line that only IPython understands."""
    python = shell.input_transformer_manager.transform_cell(line)
    if "get_ipython()" not in python or "get_ipython()" in line:
        return None
    if "_magic('time" in python:
        return "To time the cell, put %%time on the line above %%ranks. To time a part, use time.perf_counter()."
    if "_magic(" in python:
        return f"Ranks run plain Python. Run `{line}` in an ordinary cell."
    return f"Ranks run plain Python. Use an ordinary cell, or call os.system({line.partition('!')[2]!r}) on each rank."
