import pytest

from tests.conftest import HAS_GPU


@pytest.fixture
def project(project):
    project.environment["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
    return project
