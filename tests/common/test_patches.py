import sys
import types

from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.common import patches


@settings(derandomize=True, deadline=None)
@given(st.permutations(range(4)), st.booleans())
def test_patches_are_undone_in_any_order(order, is_inherited):
    class Base:
        def word(self):
            return ()

    owner = type("Derived", (Base,), {}) if is_inherited else Base
    before = dict(vars(owner))
    made = [patches.wrap(owner, "word", lambda word, self, n=n: (*word(self), n)) for n in range(4)]
    for count, n in enumerate(order, 1):
        made[n].undo()
        assert owner().word() == tuple(sorted(order[count:]))
    assert dict(vars(owner)) == before


def test_a_callback_gets_a_module_once_it_has_been_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setitem(sys.modules, "imported_early", types.SimpleNamespace(VALUE=2))
    seen = []
    for name in ("imported_late", "imported_early"):
        patches.on_import(name, lambda module: seen.append(module.VALUE))
    assert seen == [2]
    __import__("imported_late")
    del sys.modules["imported_late"]
    assert seen == [2, 3]
