import pytest

from experiments.__main__ import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a line in a new folder, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        # Eight virtual devices on a few cores are slow.
        trains = (
            line.startswith(("train", "grid", "reproduce", "compare")) and "--devices" not in line
        )
        return main(line.split() + ["--devices", "1"] * trains), *capsys.readouterr()

    return run
