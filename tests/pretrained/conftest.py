import subprocess
import sys

import pytest

from programs import BUILD, ROOT

FOLDER = BUILD / "models"


@pytest.fixture(scope="session")
def exported():
    """exported(ENTRY, PART, EXPORTER) gives the path of an original, which it exports unless an earlier run has."""

    def export(entry, part="", exporter=""):
        path = entry.path(FOLDER, part, exporter)
        if not path.exists():
            command = [sys.executable, "-m", "models.pretrained", entry.name, "--folder", FOLDER]
            subprocess.run(command, cwd=ROOT, check=True)
        return path

    return export
