import pytest
import torch
from ranks import WIRES, Launches


@pytest.fixture(scope="session", autouse=True)
def launches(request):
    """A job's ranks mostly wait for each other, so those on the checking wire run beside the other tests."""
    by_wire = {wire: Launches(request.session.items, wire) for wire in WIRES}
    yield by_wire
    for own in by_wire.values():
        own.stop()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [None, *WIRES].index(getattr(item.function, "wire", None)))
    gpus = torch.cuda.device_count()
    for item in items:
        if item.get_closest_marker("gpu"):
            needed = getattr(item, "callspec", None) and item.callspec.params.get("nproc")
            if gpus < (needed or 1):
                item.add_marker(pytest.mark.skip(reason=f"needs {needed or 1} GPU(s)"))
