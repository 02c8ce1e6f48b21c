"""The course's exercises, a file for each worksheet. Each is a `labkit.Exercise`. The answers are in ../solutions.

A hint names a mistake only on evidence: the answer's values are those of an oracle that makes that mistake, or the
judge has seen the mistake itself. Every other wrong answer is told what differs, and no more. Each trial is a launch,
so an exercise has as few as it can.

labkit imports this folder as labkit.workshop.checks. Nothing is imported here, so that a rank loads only what it needs.
"""
