"""The programs in mistakes/ get the diagnosis that their KIND asks for, at a line that they mark."""

import runpy
from pathlib import Path

import pytest
from helpers import outcome

PROGRAMS = sorted((Path(__file__).parent / "mistakes").glob("*.py"))
# The ranks that must have a site, where that is not all of them.
RANKS_WITH_SITES = {
    "barrier_rank0_only": {0},
    "exit_on_nan": {1},
    "isend_never_waited": {0},
    "loss_dict_missing_key": {0},
    "raise_on_one_rank": {1},
    "uneven_batches": {0},
}
PARAMETERS = {
    "call_inner_module": {"weight", "bias"},
    "different_vocab_per_rank": {"weight"},
    "unfreeze_after_wrap": {"0.weight", "0.bias"},
    "unused_layer": {"leftover.weight", "leftover.bias"},
    "weight_replaced_one_step": {"weight", "bias"},
}


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_program(path):
    program = runpy.run_path(str(path))
    kind = program["KIND"]
    result = outcome(program["main"], ranks=program["RANKS"])
    assert [finding.kind for finding in result.findings] == ([] if kind in ("healthy", "silent") else [kind])
    for finding in result.findings:
        assert finding.hint and finding.sites
        for site in finding.sites:
            assert site.filename == str(path)
            assert site.source == path.read_text().splitlines()[site.lineno - 1].strip()
            assert "step()" in site.source if kind == "drift" else site.source.endswith("# <- here")
            assert site.source in str(finding)
        if kind != "ddp" and path.stem != "new_group_own_members":  # there, the first to fail ends the run
            assert {site.rank for site in finding.sites} == RANKS_WITH_SITES.get(path.stem, {0, 1})
        if path.stem in PARAMETERS:
            assert set(finding.parameters) == PARAMETERS[path.stem]
