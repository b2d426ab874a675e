"""How a model's library names and stores it. This is for a plain module, and `integrations` has the others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from swaprt.weights.files import Stored


class Saver(NamedTuple):
    """A method that writes a module's weights. It takes a `state_dict` in their place."""

    method: str
    folder: str  # the name of its first argument
    needed: Callable[[], Collection[str] | None]  # the keys that it reads, if not all


class Conventions:
    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def converted(self, found: Mapping[str, Stored]) -> Mapping[str, Stored]:
        """The tensors of a file whose keys differ from the model's, as the library would rearrange them."""
        return found

    def adopt(self, folder: Path) -> None:
        """Take in what lies beside the weights."""

    def exported_key(self, key: str) -> str:
        return key

    def needed_to_describe(self) -> Collection[str]:
        """The names of the weights that `describe` must be given."""
        return ()

    def describe(self, folder: Path, tensors: dict[str, Tensor]) -> list[str]:
        """Write what the library needs beside an export's weights. Returns the files that must not be there."""
        for description in (getattr(self.model, name, None) for name in ("config", "generation_config")):
            if description is not None and hasattr(description, "save_pretrained"):
                description.save_pretrained(folder)
        return []
