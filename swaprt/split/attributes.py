"""What a run does to the modules' attributes: who reads, sets and changes each, and at which site."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import Tensor

from swaprt.model.anatomy import Anatomy
from swaprt.plan.problem import ancestors
from swaprt.state.accesses import ADD, READ, SET
from swaprt.state.snapshot import Key, Snapshot
from swaprt.support import private


def home_of(key: Key, layers: Collection[str]) -> str | None:
    """The layer that an attribute is in."""
    return next((name for name in (key[0], *ancestors(key[0])) if name in layers), None)


class Accesses:
    """Of the attributes that are reported. A user is a layer's name, or None for glue."""

    def __init__(self) -> None:
        self.users: dict[Key, set[str | None]] = {}
        self.setters: dict[Key, set[str | None]] = {}
        self.first_read: dict[Key, int] = {}  # the site at which it read what an earlier call had left
        self.last_set: dict[Key, tuple[str | None, int]] = {}

    def note(self, key: Key, use: int, user: str | None, site: int) -> None:
        if use == ADD:
            return
        self.users.setdefault(key, set()).add(user)
        if use == SET:
            self.setters.setdefault(key, set()).add(user)
            self.last_set[key] = user, site
        elif key not in self.last_set or (self.last_set[key][0] is not None and self.last_set[key] != (user, site)):
            self.first_read.setdefault(key, site)


class Changes(Accesses):
    """For a recording. It also sees changes inside an attribute's value, by comparing."""

    def __init__(
        self, anatomy: Anatomy, watched: Collection[Key], layers: Collection[str], owned: Collection[Key]
    ) -> None:
        """The `owned` keys are known to be changed by their layers."""
        super().__init__()
        self._owned = owned
        self._modules, self.start = anatomy.distinct, Snapshot(anatomy.distinct)
        self.homes = {key: home_of(key, layers) for key in watched}
        self._own = defaultdict(list)
        for key, home in self.homes.items():
            self._own[home].append(key)
        self.by_layers: dict[Key, set[str]] = defaultdict(set)  # the layers that change it
        self.last_write: dict[Key, int] = {}  # by glue
        self.changed: set[Key] = set()  # by the run as a whole
        self.rebound: set[Key] = set()
        self.touched: set[Key] = set()  # with the states that are written
        self.storages: set[int] = set()  # older than the run, and written in it
        self._in_layer: dict[Key, Snapshot] | None = None
        self._in_glue: dict[Key, Snapshot] = {}

    def _keep(self, key: Key) -> Snapshot:
        return Snapshot(self._modules, only=[key])

    def note(self, key: Key, use: int, user: str | None, site: int) -> None:
        super().note(key, use, user, site)
        kept = self._in_glue if self._in_layer is None else self._in_layer
        if use != READ and user is None:
            self.last_write[key] = site
        elif use != READ and user is not None:
            self.by_layers[key].add(user)
        if key not in kept and (key in self.first_read or user is not None):
            kept[key] = self._keep(key)

    def keeps(self, layer: str, tensor: Tensor) -> bool:
        """Whether the attributes of the layer that is running had this tensor when its call began."""
        kept = self._in_layer or {}
        return any(kept[key].holding([private.storage_id(tensor)]) for key in self._own[layer] if key in kept)

    def reach(self, site: int) -> None:
        """Glue has come to this site, or to the end."""
        for key, snapshot in self._in_glue.items():
            if snapshot.changes():
                self.last_write[key], self._in_glue[key] = site, self._keep(key)

    @contextlib.contextmanager
    def layer(self, name: str) -> Iterator[None]:
        kept = self._in_layer = {key: self._keep(key) for key in self._own[name]}
        older = set(self.storages) if self.homes else self.storages
        try:
            yield
        finally:
            self._in_layer = None
        for key, snapshot in kept.items():
            if snapshot.changes() or snapshot.holding(self.storages - older):
                self.by_layers[key].add(name)
            reader = key in self.first_read and not self.by_layers[key] and key not in self._owned
            if key in self._in_glue or reader:  # glue may yet change it, perhaps under another name
                self._in_glue[key] = self._keep(key)

    def finish(self, site: int, states: Collection[Key]) -> None:
        """A write to one of the `states` changes no attribute. Rebinding one does."""
        self.reach(site)
        self.rebound = self.start.rebound()
        self.touched = self.start.changes() | self.start.holding(self.storages)
        self.changed = self.rebound | self.touched.difference(states)
