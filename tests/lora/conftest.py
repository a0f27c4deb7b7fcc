import pytest

from tests.adapters import peft_model


@pytest.fixture(scope="package")
def policies(checkpoint):
    """Three adapters of the shared checkpoint, which tests must not change."""
    return [peft_model(checkpoint, seed, r=rank) for seed, rank in enumerate((4, 4, 9))]
