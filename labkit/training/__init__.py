"""Train a Task with a strategy on real ranks, measure it, and compare strategies."""
