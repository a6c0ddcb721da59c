#!/bin/sh
# Usage: venv.sh FOLDER NAME...
# Makes a Python environment if there is none, and installs requirements/NAME.txt into it unless it has them.
set -eu
scripts=$(dirname "$0")
venv=$1
shift

if [ ! -x "$venv/bin/pip" ]; then
    "$scripts/packages.sh" install python
    python=python3
    # The ONNX Runtime that the tests compare with needs Python 3.11, and Ubuntu 22.04 comes with 3.10.
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        "$scripts/packages.sh" install python3.11
        python=python3.11
    fi
    $python -m venv "$venv"
fi

for name in "$@"; do
    wanted=$scripts/requirements/$name.txt
    installed=$venv/installed-$name.txt
    if ! cmp -s "$wanted" "$installed"; then
        echo "Installing the Python packages of $wanted into $venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$wanted"
        cp "$wanted" "$installed"
    fi
done
