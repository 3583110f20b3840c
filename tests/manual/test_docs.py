"""The Python blocks of the README and the docs, and the examples in the public docstrings."""

import ast
import doctest
import inspect
import re
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxloss

pytestmark = pytest.mark.smoke

ROOT = Path(__file__).parents[2]
OPTIONAL_PACKAGES = {"torch", "transformers"}
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each block's first line number and code, padded so that tracebacks point into the page."""
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        lines_before = text.count("\n", 0, match.start(1))
        yield lines_before + 1, "\n" * lines_before + textwrap.dedent(match[1])


def skip_without_optional_packages(code):
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.ImportFrom(module=module) | ast.Import(names=[ast.alias(name=module), *_]):
                if module.partition(".")[0] in OPTIONAL_PACKAGES:
                    try:
                        exec(ast.unparse(node), {})
                    except ImportError as error:
                        pytest.skip(f"`{ast.unparse(node)}` fails: {error}")


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if any(python_blocks(page))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, subtests, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    # Leaving this context undoes any mesh that the page sets for good.
    with jax.set_mesh(jax.sharding.get_mesh()):
        for line, code in python_blocks(page):
            with subtests.test(line=line):
                skip_without_optional_packages(code)
                exec(compile(code, page, "exec"), namespace)


DOCSTRINGS = [
    docstring
    for name in jaxloss.__all__
    for docstring in doctest.DocTestFinder().find(
        getattr(jaxloss, name), name, globs={"jax": jax, "jnp": jnp, "jaxloss": jaxloss}
    )
    if docstring.examples
]


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda docstring: docstring.name)
def test_docstring_examples_print_what_they_show(docstring):
    report = []
    results = doctest.DocTestRunner(verbose=False).run(docstring, out=report.append)
    assert not results.failed, "".join(report)


FUNCTIONS = [name for name in jaxloss.__all__ if inspect.isfunction(getattr(jaxloss, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reference_gives_the_full_signature(name):
    signature = inspect.signature(getattr(jaxloss, name))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8").replace("\n    ", " ")
    assert f"\n{name}{inspect.Signature(bare)}\n".replace("'", '"') in reference
