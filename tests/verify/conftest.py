import pytest

from mhc_np.cli import main


@pytest.fixture
def run(capsys):
    def run(*args):
        status = main([str(arg) for arg in args])
        captured = capsys.readouterr()
        if status == 2:
            assert len(captured.err.splitlines()) == 1
        return status, " ".join((captured.out + captured.err).split())

    return run
