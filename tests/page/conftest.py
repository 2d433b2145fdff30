import pytest

from tests.page.traffic import Site


@pytest.fixture
async def site():
    async with Site() as started:
        yield started
