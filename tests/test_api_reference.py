"""docs/api.md is what the docstrings say, and nothing public lacks one."""

import inspect

from tools import api


def test_the_page_is_up_to_date():
    current = api.PAGE.read_text(encoding="utf-8") == api.page()
    assert current, "docs/api.md is out of date: run `make docs`"


def test_everything_public_has_a_docstring():
    missing = []
    for name, item in api.public_objects().items():
        # A dataclass or a named tuple without a docstring is given its signature as one.
        if not item.__doc__ or item.__doc__.startswith(f"{item.__name__}("):
            missing.append(name)
        missing += [
            f"{name}.{key}" for key in api.public_members(item) if not inspect.getdoc(getattr(item, key))
        ]
    assert missing == []


def test_a_numpy_docstring_becomes_markdown():
    docstring = """Sum ``a * b`` as `Sum` and `other` do.

    Parameters
    ----------
    a, b : float
        Two lines
        of text.
    c : int

    A last remark.

    Notes
    -----
    Left as it is.
    """
    assert api.markdown(inspect.cleandoc(docstring), ["Sum"]).split("\n\n") == [
        "Sum `a * b` as [`Sum`](#sum) and `other` do.",
        "Parameters:",
        "- `a, b` (float): Two lines of text.\n- `c` (int)",
        "A last remark.",
        "Notes:",
        "Left as it is.",
    ]
