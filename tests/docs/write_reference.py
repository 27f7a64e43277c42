"""Writes docs/reference.md from the code. Run it after changing a public signature or docstring:

python tests/docs/write_reference.py
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
MODULES = [f"gymreplay{part}" for part in ("", ".wrappers", ".formats", ".sb3", ".distributed")]
_PROTOCOLS = ("__len__", "__getitem__", "__call__")
_OPENING = """\
# Reference

Every public name, with its docstring. Anything else is private, and may change in any release. The
package is typed, so an editor shows the types that these signatures leave out.

`python tests/docs/write_reference.py` writes this page from the code. Its examples assume:

```python
import gymnasium as gym

import gymreplay as gr
{imports}
```"""


def public_names(module_name):
    module = importlib.import_module(module_name)
    named = ((name, getattr(module, name)) for name in module.__all__)
    return {name: value for name, value in named if not inspect.ismodule(value)}


def public_members(value):
    """The methods and properties that this project gives a class, in the order of their source."""
    members = {}
    for owner in getattr(value, "__mro__", ()):
        if owner.__module__.startswith("gymreplay"):
            for name, member in vars(owner).items():
                member = getattr(member, "__func__", member)
                is_member = inspect.isfunction(member) or isinstance(member, property)
                is_public = not name.startswith("_") or (name in _PROTOCOLS and member.__doc__)
                if is_member and is_public:
                    members.setdefault(name, member)
    return members


def own_docstring(value):
    """Neither an inherited one, nor the signature that a dataclass is given for want of one."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def reference():
    contents, sections, imports = ["| Module | Names |", "|---|---|"], [], []
    for module in MODULES:
        names = public_names(module)
        links = (f"[{name}](#{_anchor(f'{module}.{name}')})" for name in names)
        contents.append(f"| [`{module}`](#{_anchor(module)}) | {', '.join(links)} |")
        sections += [f"## `{module}`", _markdown(own_docstring(importlib.import_module(module)))]
        entries = [part for name, value in names.items() for part in _entry(module, name, value)]
        examples = "\n".join(part for entry in entries for part in re.findall(r">>> .*", entry))
        if used := [name for name in names if re.search(rf"(?<![\w.]){name}\b", examples)]:
            imports.append(f"from {module} import {', '.join(used)}")
        sections += entries
    opening = _OPENING.format(imports="\n".join(imports))
    return "\n\n".join([opening, "\n".join(contents), *sections]) + "\n"


def _anchor(heading):
    return heading.replace(".", "").lower()


def _entry(module, name, value):
    yield f"### `{module}.{name}`"
    if inspect.isclass(value) and issubclass(value, BaseException):
        yield f"Derives from {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    else:
        yield f"`{name}{_signature(value)}`"
    yield _markdown(own_docstring(value))
    if dataclasses.is_dataclass(value) and (fields := list(_field_docstrings(value))):
        yield "\n".join(f"- `{field}`: {' '.join(text.split())}" for field, text in fields)
    for member_name, member in public_members(value).items():
        yield f"#### `{name}.{member_name}`"
        if isinstance(member, property):
            yield "A property, which can be assigned." if member.fset else "A property."
        else:
            yield f"`{member_name}{_signature(member)}`"
        yield _markdown(own_docstring(member))


def _signature(value):
    target = value.__init__ if inspect.isclass(value) else value
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(target).parameters.values()
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_")
    ]
    text = str(inspect.Signature(parameters)).replace("'", '"')
    return re.sub(r"<(\w+\.\w+): [^>]*>", r"\1", text)  # An enum's member, as it is written.


def _field_docstrings(value):
    [definition] = ast.parse(inspect.getsource(value)).body
    for field, after in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            yield field.target.id, after.value.value


def _markdown(docstring):
    return "\n\n".join(map(_paragraph, re.split(r"\n\s*\n", docstring)))


def _paragraph(text):
    if text.lstrip().startswith(">>>"):
        return f"```pycon\n{textwrap.dedent(text)}\n```"
    if section := re.match(r"(\w+):\n( +)", text):
        entries = re.split(rf"\n{section[2]}(?! )", text)[1:]
        items = (re.sub(r"^([\w*]+):", r"`\1`:", " ".join(entry.split())) for entry in entries)
        heading = "" if section[1] == "Args" else f"{section[1]}:\n\n"
        return heading + "\n".join(f"- {item}" for item in items)
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[\g<0>](\1)", textwrap.dedent(text))


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
