"""The settings of Sphinx, which builds the manual as a site. Run `scripts/docs`."""

import inspect
import re
from importlib import import_module
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from pydantic import BaseModel
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.search.en import SearchEnglish
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

import vmffl

project = "vmffl"
release = vmffl.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]

html_theme = "furo"
html_title = f"vmffl {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_math_renderer = "mathml"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4  # Links to headings then have the same form as on GitHub.

default_role = "code"  # In docstrings, single backticks mark code.
napoleon_use_ivar = True
napoleon_use_rtype = False
strip_signature_backslash = True  # Napoleon escapes the underscore of names such as `classes_`.
autodoc_member_order = "groupwise"
autodoc_default_options = {
    "members": True,
    # Inherited members are documented, except for those of these classes from other libraries.
    "inherited-members": "Module, ModuleList, Optimizer, Distribution, BaseModel, BaseEstimator, "
    "ClassifierMixin, DensityMixin, _MetadataRequester, BaseException, dict, tuple, str, object",
    "exclude-members": "model_config, extra_repr, set_score_request, set_partial_fit_request",
}
python_maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"


class Search(SearchEnglish):
    """English search that treats "1:1" and "1:N" as words, instead of dropping them as numbers."""

    js_splitter_code = r"var splitQuery = (query) => query.match(/1:[1n]\b|[\p{L}\p{N}_]+/giu) || [];"

    def split(self, input: str) -> list[str]:
        """Return the words of a text."""
        return re.findall(r"1:[1N]\b|\w+", input)


def write_inline_math(translator: HTML5Translator, node: nodes.math) -> None:
    """Write an equation as MathML, which browsers display without a script from the internet."""
    translator.body.append(convert(node.astext()))
    raise nodes.SkipNode


def write_block_math(translator: HTML5Translator, node: nodes.math_block) -> None:
    """Write a displayed equation as MathML, in a box that scrolls on a narrow screen."""
    translator.body.append(f'<div class="math-wrapper">{convert(node.astext(), display="block")}</div>')
    raise nodes.SkipNode


def hide_settings_signature(app: Sphinx, kind: str, name: str, value: object, *rest: Any) -> Any:
    """Hide the signature of a settings class, which repeats its attributes with pydantic's validators."""
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return "", None
    return None


def check_that_public_names_are_documented(app: Sphinx, environment: BuildEnvironment) -> None:
    """Warn about a public class or function that no page documents, since autodoc skips one silently."""
    domain = environment.domains.python_domain
    documented = {name.rpartition(".")[2] for name in domain.objects}
    for package in map(import_module, domain.modules):
        for name in package.__all__:
            value = getattr(package, name)
            if (inspect.isclass(value) or inspect.isfunction(value)) and name not in documented:
                logging.getLogger(__name__).warning(f"{package.__name__}.{name} is not in the API reference")


def setup(app: Sphinx) -> None:
    """Register the class and the functions above."""
    app.add_search_language(Search)
    app.add_html_math_renderer("mathml", (write_inline_math, None), (write_block_math, None))
    app.connect("autodoc-process-signature", hide_settings_signature)
    app.connect("env-check-consistency", check_that_public_names_are_documented)
