"""`miles report`."""
