project = "jaxbounds"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"
# A class shows what it has from private bases, such as a certificate's `save`, but not from these.
_documented_elsewhere = "Bound,Problem,Module,Mapping,tuple,BaseException"
autodoc_default_options = {"members": True, "inherited-members": _documented_elsewhere}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
html_theme_options = {"page_width": "1100px"}
