import pytest

from tests.support.provider import CachingProvider


@pytest.fixture
def provider():
    with CachingProvider() as started:
        yield started
