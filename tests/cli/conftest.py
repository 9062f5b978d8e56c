import pytest

from p2pavg import cli


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command in this process, whose logging and signal handlers it leaves alone."""
    monkeypatch.setattr(cli, "configure_logging", lambda verbose: None)
    monkeypatch.setattr("p2pavg.cli.dht.STOP_SIGNALS", ())

    def run(*argv):
        try:
            status = cli.main([str(word) for word in argv])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
