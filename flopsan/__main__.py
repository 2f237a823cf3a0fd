import os
import sys

# `python -m` puts the current folder on the path, where a project's `click.py` would be run as ours.
if (
    sys.path
    and sys.path[0] == os.getcwd()
    and not __file__.startswith(os.path.join(sys.path[0], "flopsan", ""))
):
    del sys.path[0]

from flopsan.cli.main import main

main()
