"""Bring the checks' notes in a folder of version 1 up to date, so that it still gives its findings."""

from typing import Any


def upgrade(notes: dict[str, Any]) -> None:
    for stream in notes.get("data", {}).get("streams", {}).values():
        batches = stream["batches"]
        stream["history"] = [(step, (batch, 0, 0)) for step, batch in enumerate(batches, start=1)]
        stream.update(steps=len(batches), batches=len(batches), has_dropout=False)
    unknown = {"nan": [], "steps": 0, "history": [], "lines": [], "edited": [], "has_joined": False}
    # Copies counted as replicas only if their first gradients were the same.
    notes["drift"] = {f"{key} {note['gradients']}": note | unknown for key, note in notes.get("drift", {}).items()}
