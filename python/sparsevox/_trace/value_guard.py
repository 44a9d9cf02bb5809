"""Whether the attributes, globals and closures that a trace has read still have the same values."""

from __future__ import annotations

from .model_state import ModelView
from .value_snapshot import SnapshotScope, ValueSnapshot


class ValueGuard:
    def __init__(self, scope: SnapshotScope, model: ModelView) -> None:
        snapshot = ValueSnapshot(scope, model.modules, model.tensors)
        # The first snapshot keeps alive the objects whose addresses are in its key.
        self._scope, self._expected = scope, snapshot
        # Replaced atomically, so that threads need no lock.
        self._latest = model, snapshot

    def is_satisfied(self, model: ModelView) -> bool:
        latest_model, snapshot = self._latest
        if latest_model is not model or not snapshot.is_unchanged():
            snapshot = ValueSnapshot(self._scope, model.modules, model.tensors)
            self._latest = model, snapshot
        return snapshot.key == self._expected.key
