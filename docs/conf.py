import doctest
from pathlib import Path

import jitops

project = "jitops"
release = jitops.__version__
copyright = "2026, the jitops authors"

extensions = [
    "matplotlib.sphinxext.plot_directive",
    "sphinx.ext.autodoc",
    "sphinx.ext.doctest",
    "sphinx.ext.napoleon",
]
html_theme = "furo"
html_title = "jitops"
default_role = "py:obj"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
doctest_default_flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
doctest_global_setup = "import numpy as np\nimport jitops as jo"
# The examples of `save` and `load` write to the working folder.
doctest_global_cleanup = "import pathlib\npathlib.Path('run.npz').unlink(missing_ok=True)"
# Examples find their data from __file__, which the plot directive leaves unset.
plot_pre_code = f"""{doctest_global_setup}
import matplotlib.pyplot as plt
__file__ = {str(Path(__file__).resolve().parent / "examples" / "example.py")!r}
"""
plot_formats = [("png", 110)]
plot_html_show_formats = False
plot_html_show_source_link = False
