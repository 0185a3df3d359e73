#!/bin/sh
# Prints the path of a Python 3.10 that runs. pyenv puts a python3.10 on the PATH that may not.
for candidate in python3.10 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.10*/bin/python; do
    if "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null; then
        exit 0
    fi
done
echo "The classic stack needs Python 3.10: make test-classic CLASSIC_PYTHON=/path/to/python3.10" >&2
exit 1
