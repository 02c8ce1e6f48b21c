"""Replay a record on modelled links: `own_time` finds each rank's own work, and `replay` puts the calls back in."""
