from labkit.debug.checks.running import findings
from labkit.debug.recorded.old_notes import upgrade
from labkit.watch.record import Record


def test_notes_of_version_1_give_their_findings():
    place = ["train.py", 7, "main", "model = DDP(model)"]
    notes, record = {}, Record()
    for rank in 0, 1:
        replica = {"how": "DDP", "place": place, "unsynced": {}, "gradients": [], "first": None}
        streams = {"DDP 1 in 0": {"place": place, "batches": [11, 12, 13]}}
        notes[rank] = {
            "drift": {"DDP 1 in 0": replica | {"checksums": {"weight": [rank], "bias": [5]}}},
            "data": {"streams": streams, "agreed": {}, "repeats": [], "copies": []},
        }
        upgrade(notes[rank])
    data, drift = findings(notes, record)
    assert data.summary == "Ranks 0 and 1 saw the same 3 batches."
    assert drift.parameters == ["weight"] and drift.sites[0].lineno == 7 and not record.training["failed"]
