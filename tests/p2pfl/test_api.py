import inspect

import pytest

import p2pfl


@pytest.mark.parametrize("name", p2pfl.__all__)
def test_signatures_can_be_inspected_as_notebooks_and_mocks_do(name):
    exported = getattr(p2pfl, name)
    for function in filter(inspect.isfunction, (exported, *vars(exported).values())):
        assert inspect.signature(function).parameters
