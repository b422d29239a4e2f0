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
napoleon_custom_sections = [("Attributes", "params_style")]  # so that one entry can describe several
smartquotes = False  # a quoted word is often a Python string

html_theme = "furo"
html_title = f"relucid {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
html_show_search_summary = False  # summaries are fetched, which fails without a server


def without_constructor(app, kind, name, documented, options, signature, returned):
    """Users construct only the two kinds of set. The other classes come from functions, or just list keywords."""
    if signature and kind in ("class", "exception") and documented not in (relucid.Star, relucid.Zonotope):
        return "", None
    return None


def setup(app):
    app.connect("autodoc-process-signature", without_constructor)
