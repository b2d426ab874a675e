import pytest
import torch
from ranks import RIGS, Launches, is_sampled, rig_of
from suite import part_of


def pytest_addoption(parser):
    parser.addoption("--part", help="Only the tests of this part of `make test-all`.")


@pytest.fixture(scope="session", autouse=True)
def launches(request):
    """A job's ranks mostly wait for each other, so those on the cpu rig run beside the other tests."""
    by_rig = {rig: Launches(request.session.items, rig) for rig in RIGS}
    yield by_rig
    for own in by_rig.values():
        own.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report):
    """A case's time is its own, and not that of the launch that it waited for."""
    if report.when == "call":
        report.duration = dict(report.user_properties).get("seconds", report.duration)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if part := config.getoption("part"):
        items[:] = [item for item in items if part_of(item.nodeid) == part]
    items.sort(key=lambda item: [None, *RIGS].index(rig_of(item)))
    for item in items:
        if rig_of(item) not in (None, "gpu") and not is_sampled(item):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
