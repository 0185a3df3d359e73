"""Random state as a function of the place in the run, so that none has to be saved or replayed."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*place: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest(), "big")


def seed_everything(*place: object) -> None:
    seed = derive_seed(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
