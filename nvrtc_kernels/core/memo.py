"""A bounded table of work that has been done."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Memo(OrderedDict[Hashable, Value]):
    """When it is full, its oldest entry makes room. So `get` need not write, or take a lock."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit, self._lock = limit, threading.Lock()

    def add(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self[key] = value
            if len(self) > self._limit:
                self.popitem(last=False)
        return value
