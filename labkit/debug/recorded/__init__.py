"""Jobs that torchrun runs: each rank writes to a folder, and a report reads that folder."""
