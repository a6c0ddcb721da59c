"""Checks that the C and CUDA files of each folder include only the folders that it may depend on."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE_SUFFIXES = {".c", ".h", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s+"([^"/]+)/')

MAY_INCLUDE = {
    "cli": set(),  # it sees only the public header
    "plugin": {"api", "optimizer", "runtime", "simplify", "ops", "proto", "graph"},
    "api": {"optimizer", "runtime", "simplify", "ops", "proto", "graph"},
    "optimizer": {"simplify", "ops", "proto", "graph"},
    "runtime": {"kernels", "simplify", "ops", "proto", "graph"},
    "kernels": set(),  # it knows nothing of graphs
    "simplify": {"ops", "proto", "graph"},
    "ops": {"proto", "graph"},
    "proto": {"graph"},
    "graph": set(),
    "include": set(),
}


def forbidden_includes(folder: str) -> Iterator[str]:
    forbidden = {"..", "tests", *MAY_INCLUDE} - MAY_INCLUDE[folder] - {folder, "include"}
    for path in sorted((ROOT / folder).rglob("*")):
        if path.suffix not in SOURCE_SUFFIXES:
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            include = INCLUDE.match(line)
            if include and include[1] in forbidden:
                yield f"{path.relative_to(ROOT)}:{number}: {folder}/ may not include {include[1]}/"


def main() -> int:
    faults = [fault for folder in MAY_INCLUDE for fault in forbidden_includes(folder)]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
