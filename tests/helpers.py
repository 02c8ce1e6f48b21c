"""What the tests of real ranks have in common."""

import contextlib
import sys
import time
import warnings

import cloudpickle
import psutil
import pytest

import labkit

PATIENCE = 120  # only a failing test waits this long


def ship_by_value(module_name):
    """Send this module's functions as a cell's are sent, so that no rank has to import it, and pytest with it.

    pytest rewrites `assert`, so functions for the ranks return what they saw instead.
    """
    cloudpickle.register_pickle_by_value(sys.modules[module_name])


def outcome(fn, *args, launch=labkit.run, **options):
    """The Result, whether its findings were raised or returned."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "labkit: ", RuntimeWarning)
        try:
            return launch(fn, *args, **{"timeout": PATIENCE} | options)
        except labkit.WorldError as error:
            return error.result


def diagnose(kind, fn, *args, **options):
    """The run's only finding, which must be of this kind."""
    findings = outcome(fn, *args, **options).findings
    if [finding.kind for finding in findings] != [kind]:
        pytest.fail(f"Expected {kind}, got: " + ("\n\n".join(map(str, findings)) or "no finding"))
    return findings[0]


def healthy(fn, *args, **options):
    """The values of a run, which must have no finding."""
    result = outcome(fn, *args, **options)
    if result.findings:
        pytest.fail("Expected no finding, got: " + "\n\n".join(map(str, result.findings)))
    return result.values


def sources(finding):
    return {site.rank: site.source for site in finding.sites}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def alive(pids):
    """Those that still run. An orphan that nobody reaps does not count."""
    running = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                running.append(pid)
    return running


def descendants(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]
