"""Figures, widgets and notebook displays. They take data, and start no process."""
