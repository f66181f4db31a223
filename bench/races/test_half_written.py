"""Order, under pytest: a file is taken to be whole as soon as it exists."""

import os
import tempfile
import threading
import time
from pathlib import Path


def publish(path: Path) -> None:
    draft = path.with_suffix(".new") if "FIXED" in os.environ else path
    draft.write_text("ready")
    draft.rename(path)


def test_the_file_is_whole() -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "state")
        writer = threading.Thread(target=publish, args=(path,))
        writer.start()
        time.sleep(0.03)
        while not path.exists():
            time.sleep(0.03)
        text = path.read_text()
        writer.join()
    assert text == "ready"
