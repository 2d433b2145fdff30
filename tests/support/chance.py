"""The source of the scripted agent's words and ids. conftest.py seeds it for each test, and for each test file."""

import random

chance = random.Random(0)


def random_id():
    return chance.randbytes(12).hex()
