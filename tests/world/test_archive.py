import collections
import dataclasses
import io
import json
import math
import pickle
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from helpers import outcome
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Awkward, small_task

import labkit
from labkit.network.replay import Network
from labkit.world import archive

SAMPLES = Path(__file__).parent  # never write these again: every later release must open them
SAMPLE = SAMPLES / "format-1.labkit"


def there_and_back(value, folder):
    archive.write(folder / "value", "value", {"value": value})
    return archive.read(folder / "value", {"value": lambda data: data["value"]})


def study():
    def logs(job):
        labkit.strategies.ddp(job)
        job.log(norm=job.model.head.weight.norm())
        return {"rank": job.rank}

    return labkit.compare(["single", logs], small_task(), seeds=2, epochs=2, batch_size=7, progress=False)


def pixels(figure):
    figure.set_layout_engine("none")  # its solver rounds differently from one time to the next
    figure.savefig(image := io.BytesIO(), format="raw")
    return image.getvalue()


def test_a_comparison_and_a_run_come_back(tmp_path):
    comparison = study()
    comparison.save(tmp_path / "study")
    loaded = labkit.load(str(tmp_path / "study"))
    pd.testing.assert_frame_equal(loaded.table, comparison.table)
    assert repr(loaded) == repr(comparison) and pixels(loaded.plot()) == pixels(comparison.plot())

    loaded.runs["logs"][1].save(tmp_path / "run")
    run, original = labkit.load(tmp_path / "run"), comparison.runs["logs"][1]
    for name in ("history", "evaluations", "updates", "logs", "time_split", "calls"):
        pd.testing.assert_frame_equal(getattr(run, name), getattr(original, name))
    assert run.values == [{"rank": 0}, {"rank": 1}] and run.on(net := Network()).seconds == original.on(net).seconds
    (model := Awkward()).load_state_dict(run.model.state_dict())
    torch.testing.assert_close(model.state_dict(), original.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        run.model(torch.ones(1, 4))


def test_a_failed_result_keeps_its_report(tmp_path):
    result = outcome(lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())))
    result.save(tmp_path / "result")
    loaded = labkit.load(tmp_path / "result")
    assert loaded.findings == result.findings and loaded.findings[0].kind == "mismatch"
    pd.testing.assert_frame_equal(loaded.calls, result.calls)
    assert pixels(loaded.timeline()) == pixels(result.timeline())


def test_a_result_on_a_network_says_so():
    result = labkit.run(lambda: dist.all_reduce(torch.ones(1000))).on(Network(gbits=1e-6, latency=0))
    assert result.calls["end"].max() == pytest.approx(32, rel=0.1) and "modelled" in repr(result)


def test_the_first_format_still_opens():
    comparison = labkit.load(SAMPLE)
    run = comparison.runs["logs"][0]
    (model := Awkward()).load_state_dict(run.model.state_dict())
    x, y = small_task().val.tensors
    assert run.val_loss == pytest.approx(small_task().loss(model(x), y).item())
    assert comparison.table.index.tolist() == ["single", "logs"] and len(comparison.plot().axes) == 4
    assert run.calls["op"].eq("all_reduce").sum() == 16 and run.on(Network(gbits=1e-6)).seconds > 9


def test_a_sweep_of_the_second_format_still_opens():
    study = labkit.load(SAMPLES / "format-2-comparison.labkit")
    assert study.table["ranks"].tolist() == [1, 2] and study.plot(x="ranks", y="val_loss").axes
    x, y = small_task().val.tensors
    for (run,) in study.runs.values():
        (model := Awkward()).load_state_dict(run.model.state_dict())
        assert run.val_loss == pytest.approx(small_task().loss(model(x), y).item())


def test_a_result_of_the_second_format_still_opens():
    result = labkit.load(SAMPLES / "format-2-result.labkit")
    (finding,) = result.findings
    assert finding.kind == "mismatch" and [frame.function for frame in finding.sites[1].stack] == ["hangs", "total"]
    assert result.training["steps"].tolist() == [2] * 4


def test_a_verification_of_the_second_format_still_opens():
    result = labkit.load(SAMPLES / "format-2-verification.labkit")
    assert result.verdict == "differs" and result.plot().axes
    scores, top, levels = result.values[0]
    assert scores == {torch.float32: 0.9, torch.float16: 0.8} and top.indices.tolist() == [1]
    assert levels.cat.categories.tolist() == ["lo", "mid", "hi"]


keys = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    keys | st.sets(keys), lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner)
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(values)
def test_plain_values(tmp_path_factory, value):
    back = there_and_back(value, tmp_path_factory.getbasetemp())
    assert back == value and type(back) is type(value)


def test_tensors_and_tables(tmp_path):
    tensors = [torch.tensor(math.inf), torch.empty(0, 2), torch.eye(3).bfloat16()[:, 1], torch.eye(2).bool().T]
    tensors += [torch.eye(2).to_sparse(), torch.ones(1).expand(3), torch.tensor([1j]).conj()]
    torch.testing.assert_close(there_and_back(tensors, tmp_path), tensors)
    table = pd.DataFrame({"a": ["x", None], 1: pd.array([1, None]), "when": pd.to_datetime([0, 1]), "b": [[1], 2]})
    for table in (table, table.set_index(["when", "a"]).iloc[:1], table.iloc[:0]):  # noqa: B020
        pd.testing.assert_frame_equal(there_and_back(table, tmp_path), table)


def test_keys_fields_and_categories(tmp_path):
    keys = {torch.float32: 0.9, torch.float16: 0.8, torch.device("cpu"): 1j, Path("a/b"): None, (1, "a"): 2, None: 3}
    assert list(there_and_back(keys, tmp_path).items()) == list(keys.items())

    Score = collections.namedtuple("Score", "loss top")
    score = there_and_back(Score(0.5, torch.tensor([1.0, 3.0]).topk(1)), tmp_path)
    assert (type(score).__name__, score.loss, score.top.values.item(), score.top.indices.item()) == ("Score", 0.5, 3, 1)

    levels = pd.Categorical(["lo", None, "hi"], ["lo", "mid", "hi"], ordered=True)
    when = pd.to_datetime(["2026-01-01", None, "2026-07-01"]).tz_localize("Europe/Paris")
    table = pd.DataFrame({"level": levels, "bin": pd.cut([1, 5, 9], [0, 2, 6, 10, 20]), "when": when})
    table.attrs["unit"] = "seconds"
    for each in (table, table.set_index("level"), table.set_index(["bin", "level"])):
        pd.testing.assert_frame_equal(back := there_and_back(each, tmp_path), each)
        assert back.attrs == table.attrs
    pd.testing.assert_series_equal(there_and_back(table["level"], tmp_path), table["level"])


LOOP = [1]
LOOP.append(LOOP)


@pytest.mark.parametrize(
    "value, name",
    [
        ({"f": len}, "value['f'] (builtin_function_or_method)"),
        ((1, [dataclasses.make_dataclass("Config", [])()]), "value[1][0] (Config)"),
        ({int: 1, str: 2}, "value's key <class 'int'> (type)"),
        ({"loop": LOOP}, "value['loop'][1] (list): it holds itself"),
        ([torch.ones(1, device="meta")], "value[0] (Tensor)"),
        (np.ma.masked_equal([1, 2], 1), "value (MaskedArray)"),
    ],
)
def test_what_cannot_be_saved_is_named_before_anything_is_written(tmp_path, value, name):
    with pytest.raises(TypeError, match=f"Cannot save {re.escape(name)}.*leave it out"):
        there_and_back(value, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_what_a_file_of_the_first_format_left_out_is_named(tmp_path):
    with zipfile.ZipFile(SAMPLE) as sample:
        document = json.loads(sample.read("labkit.json")) | {"left_out": ["values[0] (function)"]}
    (tmp_path / "file").write_bytes(rewritten("labkit.json", json.dumps(document)))
    with pytest.warns(RuntimeWarning, match=r"saved without values\[0\] \(function\)"):
        labkit.load(tmp_path / "file")


def test_saving_over_a_file_keeps_its_permissions(tmp_path):
    there_and_back(1, tmp_path)
    (tmp_path / "value").chmod(0o600)
    assert there_and_back(2, tmp_path) == 2 and (tmp_path / "value").stat().st_mode & 0o777 == 0o600


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    there_and_back(1, tmp_path)
    before = (tmp_path / "value").read_bytes()
    monkeypatch.setattr(np, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        there_and_back(np.ones(2), tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def rewritten(name, content):
    with zipfile.ZipFile(SAMPLE) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for member in old.namelist():
            new.writestr(member, content if member == name else old.read(member))
    return file.getvalue()


def test_files_that_are_refused(tmp_path):
    class RunsCode:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    whole, pickled, weights = SAMPLE.read_bytes(), io.BytesIO(), io.BytesIO()
    np.save(pickled, np.array([RunsCode()]))
    torch.save({}, weights)
    for content in (
        b"",
        whole[:-30],
        pickle.dumps(RunsCode()),
        weights.getvalue(),
        rewritten("0.npy", pickled.getvalue()),
    ):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match="cut short or damaged, or was not written by labkit"):
            labkit.load(tmp_path / "file")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "file").write_bytes(rewritten("labkit.json", json.dumps({"version": archive.VERSION + 1})))
    with pytest.raises(ValueError, match="newer format"):
        labkit.load(tmp_path / "file")


def test_a_recorded_folder_loads_and_can_be_saved(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "watch" / "folder_format_1.tar.gz", tmp_path, filter="data")
    result = labkit.load(next(tmp_path.rglob("rank-0.state")).parent)
    result.save(tmp_path / "job")
    assert result.calls["rank"].nunique() == len(result.values) > 1
    pd.testing.assert_frame_equal(labkit.load(tmp_path / "job").calls, result.calls)


def test_a_modelled_result_and_run_come_back(tmp_path):
    result = labkit.run(lambda: dist.all_reduce(torch.ones(1000)))
    for measured in (result, labkit.train("ddp", small_task(), epochs=1, progress=False)):
        (modelled := measured.on(Network(np.float64(1), 1e-3))).save(tmp_path / "modelled")
        loaded = labkit.load(tmp_path / "modelled")
        assert "modelled" in repr(loaded) and loaded.calls["end"].equals(modelled.calls["end"])


def test_times_and_missing_values_stay_as_they_were(tmp_path):
    noon = pd.Timestamp("2024-01-15 12:00", tz="Europe/Paris")
    later = pd.DateOffset(months=6)
    assert there_and_back(noon, tmp_path) + later == noon + later
    mixed = there_and_back(pd.Series([1, pd.NA, pd.NaT, None], dtype=object), tmp_path)
    assert list(map(repr, mixed)) == ["1", "<NA>", "NaT", "None"]
    for index in pd.date_range("2024", periods=2, tz="Europe/Paris"), pd.timedelta_range(0, periods=2, freq="2h"):
        series = pd.Series([noon, pd.NaT], index)
        pd.testing.assert_series_equal(there_and_back(series, tmp_path), series)
