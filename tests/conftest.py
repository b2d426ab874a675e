import pytest
import torch


def pytest_collection_modifyitems(items):
    gpus = torch.cuda.device_count()
    for item in items:
        if item.get_closest_marker("gpu"):
            needed = getattr(item, "callspec", None) and item.callspec.params.get("nproc")
            if gpus < (needed or 1):
                item.add_marker(pytest.mark.skip(reason=f"needs {needed or 1} GPU(s)"))
