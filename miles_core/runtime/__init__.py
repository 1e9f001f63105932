"""Running work in one process: the event loop, deadlines, signals and seeds."""
