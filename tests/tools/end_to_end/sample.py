import pytest


@pytest.mark.parametrize("name", ["ant", "bee", "wasp"])
def test_on_the_cpu(name, opvet_device):
    assert opvet_device.type == "cpu"
