"""Print every ratio beside its target. Name some benchmarks to run only those. Use a machine that is otherwise idle."""

import importlib
import operator
import platform
import sys

import torch

from labkit.world.options import usable_cores

BENCHMARKS = ["launch", "watching", "training", "scaling", "embeddings", "network", "recording", "verifying"]

if __name__ == "__main__":
    print(f"{usable_cores()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    for name in sys.argv[1:] or BENCHMARKS:
        for what, ratio, target in importlib.import_module(name).measure():
            sign, bound = target.split()
            met = {"<=": operator.le, ">=": operator.ge}[sign](ratio, float(bound))
            print(f"{what:78}{ratio:9.2f}   {target:9}{'met' if met else 'MISSED'}", flush=True)
