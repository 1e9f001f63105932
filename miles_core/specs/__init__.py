"""What plugins implement and what they are given: the hooks, and a protocol for each slot and capability."""
