"""`%%ranks`: run a cell on the live ranks of a World."""

import ast
import contextlib
import dataclasses
import sys
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from labkit.common.words import counted
from labkit.shipping import take
from labkit.world import relay
from labkit.world.api import KEPT, World, newest_world
from labkit.world.cells import NO_KEYBOARD, run_cell
from labkit.world.result import conclude, expect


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
        options = parse_argstring(self.ranks, line.partition("#")[0])
        on, taken = _ranks(options.on), self._take(options.take)
        statements, last_expression = self._compile(line, cell)
        with expect(options.expect) if options.expect else contextlib.nullcontext():
            world, news = self._world()
            taken = take(taken, on or range(world.ranks), world._loans)
            result, failure = world._perform(run_cell, (statements, last_expression, taken), on, options.timeout)
            for rank, values in zip(on or range(world.ranks), result.values):
                for shown in values or []:
                    relay.show(rank, *shown)
            result.values = [None] * len(result.values)
            if failure and NO_KEYBOARD in failure.summary and KEPT in failure.hint:
                raise UsageError(NO_KEYBOARD)
            if failure and news:
                failure = result.findings[0] = dataclasses.replace(failure, hint=failure.hint.replace(KEPT, news))
            if options.result:
                self.shell.user_ns[options.result] = result
            conclude(result, failure)

    def _world(self) -> tuple[World, str]:
        """With what to say about the ranks' variables, if they are not those of the last cell's world."""
        world, news = newest_world(), ""
        is_new = world is None
        if world is None:
            world = self._own_world = World()
            if isinstance(self.shell.user_ns.get("world", world), World):
                self.shell.user_ns["world"] = world
        if is_new and self._last_ranks:
            news = "This cell ran on a new world: the variables of the closed one are gone."
            print(
                f"labkit: the world of {counted(self._last_ranks, 'rank')} was closed, so this cell starts an empty "
                f"one of {world.ranks}. To go on as before, run the cells again from the one that made the world.",
                file=sys.stderr,
            )
        elif is_new:
            news = (
                "This cell ran on a new world. Ranks need their own imports; --take gives them a notebook's variable."
            )
        self._last_ranks = world.ranks
        return world, news

    def _take(self, words: list[str]) -> dict[str, Any]:
        names = ",".join(words).replace(",", " ").split()
        if missing := [name for name in names if name not in self.shell.user_ns]:
            raise UsageError(f"--take: the notebook has no variable {missing[0]!r}. Put rank numbers before --take.")
        return {name: self.shell.user_ns[name] for name in names}

    def _compile(self, line: str, cell: str) -> tuple[CodeType, CodeType | None]:
        source = f"\n{cell}"  # the magic's own line counts, as it does in the editor
        number = len(self.shell.history_manager.input_hist_raw) - 1  # execution_count may be one ahead
        filename = self.shell.compile.cache(source, number, raw_code=f"%%ranks {line}{source} ")
        try:
            body = ast.parse(source, filename).body
        except SyntaxError as error:
            if advice := _instead_of((error.text or "").strip(), self.shell):
                raise UsageError(f"Ranks run plain Python. {advice}") from None
            raise
        last_expression = None
        if body and isinstance(last := body[-1], ast.Expr) and not cell.rstrip().endswith(";"):
            last_expression = compile(ast.Expression(last.value), filename, "eval", dont_inherit=True)
            body.pop()
        return compile(ast.Module(body, []), filename, "exec", dont_inherit=True), last_expression


def _ranks(words: list[str]) -> list[int] | None:
    numbers = ",".join(words).replace(",", " ").split()
    if not all(number.isdecimal() for number in numbers):
        raise UsageError(f"Expected rank numbers such as 0 or 0,2; got {' '.join(words)!r}. For variables, use --take.")
    return sorted(set(map(int, numbers))) or None


def _instead_of(line: str, shell: Any) -> str | None:
    """What to do instead of a line that only IPython understands."""
    python = shell.input_transformer_manager.transform_cell(line)
    if "get_ipython()" not in python or "get_ipython()" in line:
        return None
    if "_magic('time" in python:
        return "To time the cell, put %%time on the line above %%ranks. To time a part, use time.perf_counter()."
    if "_magic(" in python:
        return f"Run `{line}` in an ordinary cell."
    return f"Run `{line}` in an ordinary cell, or call os.system({line.partition('!')[2]!r}) on each rank."
