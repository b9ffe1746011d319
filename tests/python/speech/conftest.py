import pytest


@pytest.fixture
def read(tmp_path, capfd):
    """Reads a file with this name and content. FFmpeg must print nothing meanwhile."""
    import known_sound

    def run(name, content):
        found = known_sound.read(tmp_path / name, content)
        assert capfd.readouterr() == ("", "")
        return found

    return run
