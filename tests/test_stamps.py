from collections import OrderedDict

import pytest
from torch import nn

from swaprt.support.stamps import KEPT, Stamps

CHANGES = {
    "a mode": lambda module: module.eval(),
    "an attribute": lambda module: setattr(module, "in_features", 3),
    "a new attribute": lambda module: object.__setattr__(module, "new", 1),
    "a deleted attribute": lambda module: delattr(module, "in_features"),
    "a parameter": lambda module: setattr(module, "bias", None),
    "a hook": lambda module: module.register_forward_hook(print),
    "an ordered dict": lambda module: module.table.update(key=1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_kind_of_change_is_seen(name):
    for _ in range(100):  # until the interpreter has specialised the code
        (module := nn.Linear(1, 1)).table = OrderedDict()
        stamps = Stamps([vars(module), *(table for table in vars(module).values() if isinstance(table, dict))])
        module.train()
        assert stamps.unchanged() == KEPT
        CHANGES[name](module)
        assert not stamps.unchanged()
