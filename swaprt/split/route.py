"""What tells a stage which calls are sites, and which of them are its own."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

_RANDOM_NAMES = """rand randn randint randperm rand_like randn_like randint_like normal normal_ uniform_ random_
    bernoulli bernoulli_ multinomial poisson binomial exponential_ geometric_ cauchy_ log_normal_ gumbel_softmax
    dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout rrelu
    rrelu_ _standard_gamma _sample_dirichlet"""
RANDOM = frozenset(_RANDOM_NAMES.split())


@dataclass
class Route:
    layers: dict[int, str]  # by the module's id
    states: dict[int, str]  # parameters and written buffers, by the tensor's id
    local: frozenset[str]  # the names in those two that this rank runs
    device: torch.device
    generators: list[torch.Generator]
    random: frozenset[str] = RANDOM  # the names of the operations that draw from the generators
    keeping: bool = False  # the script's checkpointed regions run as plain code
    _held: dict[str, torch.Tensor] = field(default_factory=dict)

    def track(self, name: str, tensor: torch.Tensor) -> None:
        """A buffer may be rebound. Holding on to its tensor keeps any other from getting that id."""
        if name in self._held:
            self.states.pop(id(self._held[name]), None)
        self._held[name], self.states[id(tensor)] = tensor, name
