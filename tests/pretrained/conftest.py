import subprocess
import sys
from pathlib import Path

import pytest

from models.catalogue import export_path
from programs import BUILD, ROOT

FOLDER = BUILD / "models"


@pytest.fixture(scope="session")
def exported():
    """exported(ENTRY, PART, EXPORTER) gives the path of an original, which it exports unless an earlier run has."""

    def export(entry, part="", exporter=""):
        path = export_path(FOLDER, entry.repository, part, exporter)
        if not path.exists():
            source = [Path(entry.repository).name, *(["--exporter", exporter] if exporter else [])]
            command = [sys.executable, "-m", "models.pretrained", *source, "--folder", FOLDER]
            subprocess.run(command, cwd=ROOT, check=True)
        return path

    return export
