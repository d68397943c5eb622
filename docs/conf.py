"""Build with: sphinx-build -W docs docs/_build"""

import hyperspy.api as hs

import hyperspy_cnmf

hs.preferences.General.show_progressbar = False

project, release = "hyperspy_cnmf", hyperspy_cnmf.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx_gallery.gen_gallery"]
exclude_patterns = ["_build", "examples"]
html_theme = "pydata_sphinx_theme"
html_show_copyright = False
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 2
autodoc_typehints = "none"
numpydoc_show_class_members = False
sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "write_computation_times": False,
}
