"""Names parameters by their ids, also when the job has dropped its model before the device's results came."""

from __future__ import annotations

from ...job.models import Held, Models


class ParameterNames:
    """The names of the models' parameters, now and before the models last changed. It holds no tensor."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._version = -1
        self._latest: dict[int, Held] = {}
        self._earlier: dict[int, Held] = {}

    def remember(self) -> None:
        if self._version != self._models.version:
            self._version = self._models.version
            self._earlier = self._latest
            self._latest = {id(p): held for held, p in self._models.parameters()}

    def by_id(self) -> dict[int, Held]:
        """Returns each parameter under its id, in the models' order."""
        return self._earlier | self._latest | {id(p): held for held, p in self._models.parameters()}
