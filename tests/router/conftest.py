import pytest

from tests.router.rig import rig_in


@pytest.fixture
async def rig(tmp_path):
    async with rig_in(tmp_path) as rig:
        yield rig


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def stream(request):
    return request.param
