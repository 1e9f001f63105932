"""Building a run from its plan, and running it."""
