"""How a model's library names and stores it. This is for a plain module, and `integrations` has the others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from swaprt.errors import UsageError
from swaprt.loading.files import SINGLE, Stored

Values = Callable[[Tensor], Tensor]  # from one of the model's tensors to a copy of it on the host


class Saver(NamedTuple):
    """A method that writes a module's weights. It takes a `state_dict` in their place."""

    method: str
    folder: str  # the name of its first argument
    needed: Callable[[], Collection[str] | None]  # the keys that it reads, if not all


class Portion(NamedTuple):
    """Entries of an export that one rank makes, and the model's tensors that it needs for them."""

    tensors: list[Tensor]
    make: Callable[[Values], Mapping[str, Tensor]]


def as_it_is(key: str, tensor: Tensor) -> Portion:
    return Portion([tensor], lambda values: {key: values(tensor)})


class Conventions:
    file = SINGLE  # that `entries` belong in

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    # Reading

    def start(self) -> None:
        """Give values to the weights on the meta device that no file is expected to have."""

    def converted(self, found: Mapping[str, Stored], folder: Path) -> Mapping[str, Stored]:
        """The tensors of a file whose keys differ from the model's, as the library would rearrange them."""
        return found

    def ties(self) -> list[tuple[Tensor, Tensor]]:
        """Pairs of weights of which the library, when it loads a file, would replace the first by the second."""
        return []

    def is_computed(self, name: str) -> bool:
        """Whether the library leaves this weight out of its files, because its initialiser makes it again."""
        return False

    def may_be_new(self, name: str) -> bool:
        """Whether the library would initialise this weight if a file lacked it."""
        return False

    def adopt(self, folder: Path) -> None:
        """Take in what lies beside the weights."""

    # Writing

    def entries(self) -> dict[str, Tensor]:
        """The model's own tensors, under keys that the library reads."""
        return {key: value for key, value in self.model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}

    def portions(self) -> list[Portion]:
        return [as_it_is(key, tensor) for key, tensor in self.entries().items()]

    def merged(self) -> Conventions:
        raise UsageError(f"merge=True is for a model with adapters, and this is a {type(self.model).__name__}.")

    def needed_to_describe(self) -> Collection[str]:
        """The names of the weights that `describe` must be given."""
        return ()

    def describe(self, folder: Path, tensors: dict[str, Tensor]) -> list[str]:
        """Write what the library needs beside an export's weights. Returns the files that must not be there."""
        for description in (getattr(self.model, name, None) for name in ("config", "generation_config")):
            if description is not None and hasattr(description, "save_pretrained"):
                description.save_pretrained(folder)
        if hasattr(type(self.model), "save_config"):
            self.model.save_config(folder)  # type: ignore[operator]
        return []
