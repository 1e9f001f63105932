"""Seeding the global generators, so that users' code that draws from them also repeats exactly."""

import random
import sys


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
