"""Sphinx's settings for the manual as a site. development.md has the command that builds it."""

import relucid

project = "relucid"
release = relucid.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3  # so that links to headings are the same as in the repository
default_role = "py:obj"  # a name in backquotes in a docstring links to what it names
add_module_names = False
maximum_signature_line_length = 88
autodoc_member_order = "bysource"
napoleon_use_ivar = True

html_theme = "furo"
html_title = f"relucid {release}"
html_show_copyright = False
html_copy_source = False
