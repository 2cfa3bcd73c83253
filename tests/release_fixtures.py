"""Opens the files that earlier releases wrote. `fixtures/releases/make_fixtures.py` made them."""

import tarfile
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/releases"


def extract_release(version, directory):
    """Extract a release's archives, and point the absolute paths in JSON files at `directory`."""
    for path in (FIXTURE_DIRECTORY / version).glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="tar")
    for path in directory.rglob("*.json"):
        path.write_text(path.read_text().replace(f"/tmp/mmsmile-{version}", str(directory)))
    return directory
