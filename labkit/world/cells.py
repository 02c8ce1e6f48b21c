"""In a rank: run a notebook cell, and stand in for what code in a notebook takes for granted."""

import base64
import builtins
import functools
import secrets
import sys
from types import CodeType, ModuleType
from typing import Any

from labkit.common import patches
from labkit.world import relay

Shown = tuple[dict[str, Any], dict[str, Any]]  # data and metadata by MIME type, as Jupyter takes them

NO_KEYBOARD = "A rank has no keyboard. Call input() in an ordinary cell, and pass the answer on with --take."
_RICH = [f"_repr_{kind}_" for kind in ("mimebundle", "html", "markdown", "svg", "png", "jpeg", "latex", "json")]
_LONGEST_TEXT = 20_000


def run_cell(statements: CodeType, last_expression: CodeType | None, taken: None) -> list[Shown]:
    """Returns the cell's value and open figures, so that the notebook can show them in the order of the ranks.

    What was `taken` has been assigned on arrival.
    """
    variables = vars(sys.modules["__main__"])
    try:
        exec(statements, variables)
        value = eval(last_expression, variables) if last_expression else None
    except BaseException:
        _show_figures()
        raise
    shown = _take_figures()
    if value is not None and not any(value is figure for figure in shown):
        shown.insert(0, value)
    return [_format(each) for each in shown]


def _take_figures() -> list[Any]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if not pyplot:
        return []
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
    pyplot.close("all")
    return figures


def _format(value: Any) -> Shown:
    data: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        from labkit.show.style import png

        data = {"image/png": png(value)}
    elif any(hasattr(type(value), method) for method in _RICH):
        from IPython.core.formatters import DisplayFormatter

        data, metadata = DisplayFormatter().format(value)
        data.pop("application/vnd.jupyter.widget-view+json", None)  # a rank's widget has no line to the browser
    text = repr(value)
    data["text/plain"] = text if len(text) < _LONGEST_TEXT else text[:_LONGEST_TEXT] + " ..."
    return data, metadata


def display(*values: Any, raw: bool = False, metadata: Any = None, display_id: Any = None, **options: Any) -> Any:
    """As IPython's, whose DisplayHandle and update_display call this one."""
    if display_id is True:
        display_id = secrets.token_hex(16)
    if options.get("clear"):
        clear_output(wait=True)
    for value in values:
        data, own_metadata = (value, {}) if raw else _format(value)
        if data.keys() == {"text/plain"} and not display_id:
            print(data["text/plain"])
            continue
        shown = {"data": _encoded(data), "metadata": own_metadata | (metadata or {})}
        relay.send("display", shown | {"display_id": display_id, "update": options.get("update")})
    if display_id:
        from IPython.display import DisplayHandle

        return DisplayHandle(display_id)
    return None


def _encoded(data: dict[str, Any]) -> dict[str, Any]:
    return {kind: base64.b64encode(part).decode() if isinstance(part, bytes) else part for kind, part in data.items()}


def clear_output(wait: bool = False) -> None:
    relay.send("clear", bool(wait))


def _show_figures(*_: object, **__: object) -> None:
    display(*_take_figures())


def _input(*_: object) -> str:
    raise EOFError(NO_KEYBOARD)


def _breakpoint(*_: object, **__: object) -> None:
    advice = "Print what you need, or look at the ranks' variables afterwards in another %%ranks cell."
    print(f"labkit: a rank has no keyboard, so it runs on past this breakpoint. {advice}", file=sys.stderr)


def _stand_in(stand_ins: dict[str, Any], module: ModuleType) -> None:
    for name in stand_ins.keys() & vars(module):
        patches.replace(module, name, functools.partial(stand_ins.get, name))  # whatever was there before


def _use_text_bars(module: ModuleType) -> None:
    from tqdm.std import tqdm, trange

    _stand_in({"tqdm": tqdm, "tqdm_notebook": tqdm, "trange": trange, "tnrange": trange}, module)


@functools.cache
def act_as_notebook() -> None:
    """No module is imported to be patched, which would cost every rank a second."""
    displays = {"display": display, "clear_output": clear_output}
    stand_ins: dict[str, dict] = {
        "IPython.display": displays,
        "IPython.core.display": displays,  # where IPython 7 has them
        "IPython.core.display_functions": displays,
        "builtins": {"input": _input},
        "matplotlib.pyplot": {"show": _show_figures},
        "pdb": {"set_trace": _breakpoint},
        "sys": {"breakpointhook": _breakpoint},
    }
    for name, own in stand_ins.items():
        patches.on_import(name, functools.partial(_stand_in, own))
    patches.on_import("tqdm.notebook", _use_text_bars)
    vars(builtins)["display"] = display
