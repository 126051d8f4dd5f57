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
doctest_global_setup = "import numpy as np\nimport jitops as jo"
plot_pre_code = doctest_global_setup + "\nimport matplotlib.pyplot as plt"
plot_formats = [("png", 110)]
plot_html_show_formats = False
plot_html_show_source_link = False
