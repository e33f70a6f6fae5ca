import pytest

# A dense model, a mixture of experts, and one with a vision tower.
IN_CI = {"llama", "llama-yarn", "tied", "deepseek-moe", "gemma3-vision"}


def pytest_itemcollected(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if given.get("family", "llama") not in IN_CI:
        item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.extended)
