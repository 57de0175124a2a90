import pytest

from scenetag.workers.batch.components import Components
from tests.support.tiny_model import TinyEngine, create_tiny_registry


@pytest.fixture
def tiny_components():
    """The tiny model, which tags a photo with its size, in place of the real ones."""
    return Components(create_registry=create_tiny_registry, create_engine=TinyEngine)
