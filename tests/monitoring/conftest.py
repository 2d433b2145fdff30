import pytest

from tests.support.provider import CachingProvider
from tests.support.site import PATIENT_STORE, Site


@pytest.fixture
def provider():
    with CachingProvider() as started:
        yield started


@pytest.fixture
async def site(provider, start_proxy):
    return Site(provider, await start_proxy(store=PATIENT_STORE))
