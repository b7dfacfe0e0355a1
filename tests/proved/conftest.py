import pytest


@pytest.fixture
def prove(tmp_path):
    """Compile a case's kernel as its source now stands, and return sentryward's verdict on its launch."""
    from tools.proof.launch import record
    from tools.proof.verdict import verify

    return lambda case, with_c=True: verify(case, record(case, tmp_path), tmp_path, with_c)
