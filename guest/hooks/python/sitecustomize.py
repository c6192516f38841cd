"""Loads Hearth's hook into Python. The preloaded library puts this folder first in PYTHONPATH.

Every version of Python reads this file, so it uses no newer syntax.
"""

import os
import sys

_FOLDER = os.path.dirname(__file__)

if sys.version_info >= (3, 7):  # noqa: UP036
    import _hearth

    _hearth.install()

# The program finds its own search path, as if this folder had never been in it.
sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
if os.environ.get("PYTHONPATH") == _FOLDER:
    del os.environ["PYTHONPATH"]
elif os.environ.get("PYTHONPATH", "").startswith(_FOLDER + ":"):
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"][len(_FOLDER) + 1 :]

# This file has taken the place of any `sitecustomize` that the system or the program has, so that one runs next.
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
