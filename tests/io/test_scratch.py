import subprocess
import sys

import pytest

from sparseengine.io._scratch import scratch_folder

HOLD = """
import pathlib, sys
from sparseengine.io._scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "tile").write_bytes(b"x")
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_scratch_of_a_killed_run_is_removed_and_that_of_a_live_one_is_not(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], **pipes) as other:
        theirs = tmp_path / other.stdout.readline().strip() / "tile"
        with scratch_folder(tmp_path) as ours, scratch_folder(tmp_path):
            assert ours.is_dir()
        assert theirs.exists() and not ours.exists()
        other.kill()
    assert theirs.exists()
    with scratch_folder(tmp_path):
        assert not theirs.exists()
    assert not list(tmp_path.iterdir())
