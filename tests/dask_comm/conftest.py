import asyncio

import pytest


@pytest.fixture(scope="module", autouse=True)
def dask_started():
    """Has Dask start the thread that it keeps for the life of a process."""
    from distributed.utils import offload

    async def start():
        await offload(int)

    asyncio.run(start())
