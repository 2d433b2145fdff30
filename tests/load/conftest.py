import pytest

from tests.support.budgets import WITH_AND_WITHOUT_ID
from tests.support.delivery import Replicas
from tests.support.distance import DistantRedis


@pytest.fixture(params=WITH_AND_WITHOUT_ID, ids=["with an id", "without an id"])
def headers(request):
    return request.param


@pytest.fixture
async def distant(redis_server):
    """List it before `start_proxy`, so that it outlives the proxies."""
    async with DistantRedis(redis_server) as relay:
        yield relay


@pytest.fixture(params=["embedded", "two replicas"])
def deployment(request):
    """Makes `Replicas` from settings: one engine with its own store, or two on one Redis."""
    if request.param == "embedded":
        return lambda **settings: Replicas(1, **settings)
    url = request.getfixturevalue("redis_server").url
    return lambda **settings: Replicas(2, redis=url, **settings)
