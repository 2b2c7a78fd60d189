import pytest

from tests.web.scene import open_scene


@pytest.fixture
def scene(url):
    with open_scene(url) as opened:
        yield opened
