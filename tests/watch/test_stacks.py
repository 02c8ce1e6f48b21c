"""A report has each rank's whole stack and the values that differ, and getting them changes nothing."""

import json
import math
import multiprocessing
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, ship_by_value

import labkit
from labkit.watch.stacks import Frame, describe_values, variables_of

ship_by_value(__name__)


def reduce_metric(size=1):
    dist.all_reduce(torch.ones(size))


def evaluate():
    reduce_metric(2)


def test_the_stacks_show_who_called_a_shared_helper():
    def main():
        for step in range(5):
            reduce_metric()
            if step == 3 and dist.get_rank() == 0:
                evaluate()

    finding = diagnose("mismatch", main)
    assert [[frame.function for frame in site.stack] for site in finding.sites] == [
        ["main", "evaluate", "reduce_metric"],
        ["main", "reduce_metric"],
    ]
    assert [site.stack[0].variables["step"] for site in finding.sites] == [3, 4]
    assert [site.stack[0].source for site in finding.sites] == ["evaluate()", "reduce_metric()"]
    for words in ("stacks part in main", "different lines", "step = 3", "step = 4", "size = 2"):
        assert words in str(finding) and words in finding._repr_html_()


@pytest.mark.parametrize("calls_first", [0, 2])
def test_a_rank_that_has_returned_shows_the_values_that_it_returned_with(calls_first):
    def main():
        for _ in range(calls_first):
            reduce_metric()
        stale, same, rank = 3 * dist.get_rank(), 7, dist.get_rank()
        if stale >= 3:
            return "early", same, rank
        dist.barrier()

    text = str(diagnose("deadlock", main))
    assert "rank 0   stale = 0\n  rank 1   stale = 3\n" in text and 'return "early"' in text


def test_the_values_of_a_method_that_the_program_ends_with():
    class Trainer:
        def train(self):
            reduce_metric()
            self.bad_epochs = dist.get_rank()
            if not self.bad_epochs:
                reduce_metric()

    def main():
        Trainer().train()
        dist.destroy_process_group()

    assert "rank 1   self.bad_epochs = 1" in str(diagnose("deadlock", main))


def test_only_numbers_and_shapes_are_kept_and_no_code_of_the_users_runs():
    ran = torch.zeros(1).share_memory_()

    def note(*_, **__):
        ran.add_(1)
        return int

    class Sly(int):
        __repr__ = __eq__ = __hash__ = note

    class SlyTensor(torch.Tensor):
        __torch_function__ = classmethod(note)
        shape = property(note)

    def main():
        rank = dist.get_rank()
        self = type("Owner", (), {"__dict__": property(note), "__class__": property(note)})()
        token, words, sly = f"secret-{rank}", [f"secret-{rank}"], Sly(rank)
        odd, lazy = torch.Tensor._make_subclass(SlyTensor, torch.ones(2, rank)), torch.nn.UninitializedParameter()
        best, lost, count, flag, huge = math.inf, math.nan, np.int32(rank), rank == 0, 2**80
        reduce_metric(1 + rank)
        return token, words, self, sly, odd, lazy, best, lost, count, flag, huge

    finding = diagnose("mismatch", main)
    variables = dict(finding.sites[1].stack[0].variables)
    assert math.isnan(variables.pop("lost")) and not ran
    assert variables == {"rank": 1, "odd": (2, 1), "lazy": (0,), "best": math.inf, "count": 1, "flag": False}
    text = json.dumps(finding.to_json_data(), allow_nan=False)
    assert "secret-1" not in text and "odd.shape = [2, 1]" in str(finding) and "lost =" not in str(finding)
    again = labkit.Finding.from_json_data(json.loads(text))
    assert str(again) == str(finding) and again.sites[1].stack[0].variables["best"] == math.inf


def test_an_error_has_the_values_at_the_line_that_raised():
    def main():
        rows = dist.get_rank()
        try:
            return 1 / rows
        finally:
            reduce_metric()

    (frame,) = diagnose("error", main).sites[0].stack
    assert (frame.source, frame.variables) == ("return 1 / rows", {"rows": 0})


def test_what_a_function_held_is_freed_when_it_returns():
    def helper():
        kept = torch.ones(2)
        reduce_metric()
        return weakref.ref(kept)

    def main():
        reference = helper()
        is_freed = reference() is None
        own = torch.ones(2)
        variables_of(sys._getframe())  # as a request for the rank's status does
        reference = weakref.ref(own)
        del own
        return is_freed, reference() is None

    assert healthy(main) == [(True, True)] * 2


def test_a_hint_about_sizes_suits_the_call():
    assert "sparse" in diagnose("mismatch", lambda: reduce_metric(1 + dist.get_rank())).hint

    def gather():
        own = torch.ones(1 + dist.get_rank())
        dist.all_gather([own.clone(), own.clone()], own)

    assert "all_gather_object" in diagnose("mismatch", gather).hint


@pytest.mark.parametrize("call", [dist.send, dist.recv], ids=["send", "recv"])
def test_a_peer_that_does_not_exist_is_named(call):
    def main():
        if dist.get_rank():
            call(torch.ones(1), dist.get_rank() + 1)

    assert "rank 2, which does not exist: there are ranks 0 and 1" in diagnose("error", main).summary


def test_an_error_in_a_queues_feeder_is_the_cause_of_the_wait():
    def main():
        queue = multiprocessing.get_context("fork").Queue()
        queue.put(torch.ones(1, requires_grad=True) * 2)
        queue.put("fine")
        queue.get()
        queue.get(timeout=0.1)

    finding = diagnose("error", main, ranks=1)
    assert "requires_grad" in finding.sites[0].source and "queue.get(timeout" in finding.sites[1].source
    assert "non-leaf tensor" in finding.details and "detach()" in finding.hint


def test_reading_the_values_of_a_traced_function_leaves_them_bound():
    def trace(frame, *_):
        variables_of(frame)
        return trace

    def add():
        first = 1
        return first + 1

    def traced():
        sys._getframe().f_trace = trace
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return add()
        finally:
            sys.settrace(before)

    assert traced() == 2


def test_numbers_that_would_be_shown_alike_are_not_said_to_differ():
    values = [{"started": 14927.3001, "stale": 3}, {"started": 14927.3002, "stale": 0}]
    stacks = {rank: [Frame("train.py", 1, "main", "", own)] for rank, own in enumerate(values)}
    assert describe_values(stacks) == ["Values that differ in main:", "  rank 0   stale = 3", "  rank 1   stale = 0"]
