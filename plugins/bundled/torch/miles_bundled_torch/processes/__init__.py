"""Processes of the run's own on this machine. Each ends when its socket does, however the driver died."""
