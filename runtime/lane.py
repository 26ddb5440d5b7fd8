"""A runner's KV cache, with a record of what is in it."""

import numpy as np

from deixis.runtime.backends.runner import Runner
from deixis.runtime.prompt import Ids
from deixis.runtime.types import Floats


class Lane:
    """A position's key is its token's id, or a negative number that stands for one embedding alone."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.forget()

    def forget(self) -> None:
        self._keys: Ids = np.empty(0, np.int64)

    def shared(self, keys: Ids) -> int:
        """How much of the start of `keys` is in the cache."""
        most = min(len(keys), len(self._keys), self.runner.length)
        return int(np.argmin(np.append(keys[:most] == self._keys[:most], False)))

    def extend(self, keys: Ids, start: int, rows: Floats) -> Floats:
        """Keeps `start` positions, and appends `rows`, the rest of `keys`. Returns the last one's logits."""
        self.runner.truncate(start)
        self._keys = keys  # Should `append` fail, the runner's length tells how much of it is there.
        return self.runner.append(rows)
