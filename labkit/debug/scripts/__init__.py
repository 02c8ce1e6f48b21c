"""`labkit run`: a stand-in for torchrun that watches a script, the workers that it starts, and its GPU code."""
