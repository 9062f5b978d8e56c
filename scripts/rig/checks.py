"""How a benchmark or a campaign fails, and compares bits."""

import hashlib
from collections.abc import Iterable
from typing import Any


class CheckError(Exception):
    """Something that must hold didn't, or couldn't be tried."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


def digest(tensors: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for each in tensors:
        hashed.update(each.detach().numpy())
    return hashed.hexdigest()
