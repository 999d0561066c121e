"""docs/reference.md is made from the code's signatures and docstrings. Running this rewrites it."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

from sennit import Scorer, Scores, Trainer, nn

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
HEAD = """# Reference of `sennit.nn`, `Trainer` and `Scorer`

<!-- Generated from the docstrings by `make reference`. -->

[Your own model](authoring.md) and [training from Python](python.md) show these at work.
"""
# By the files of sennit/nn.
SECTIONS = {
    "Models and tensors": ("module", "tensor"),
    "Layers": ("layers",),
    "Functions": ("functions", "conditions"),
    "Heads": ("heads",),
    "Convolutions and linear attention": ("recurrence",),
    "Experts": ("experts", "routing", "balancing"),
    "Losses and metrics": ("losses",),
    "Initial values": ("init", "parametrisation"),
    "Running on arrays": ("running",),
}


def call_of(name, function):
    """As it is called, with its defaults and without its types."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    arguments.args = [each for each in arguments.args if each.arg != "self"]
    for each in ast.walk(arguments):
        if isinstance(each, ast.arg):
            each.annotation = None
    return f"{name}({ast.unparse(arguments).replace('functions.', 'nn.')})"


def entry(call, thing):
    assert thing.__doc__, f"{call} has no docstring"
    return f"**`{call}`**\n\n{inspect.cleandoc(thing.__doc__)}\n"


def entries_of(name, thing):
    if not inspect.isclass(thing):
        return [entry(call_of(name, thing), thing)]
    is_made = "__init__" in vars(thing) and thing is not nn.Tensor
    entries = [entry(call_of(name, thing.__init__) if is_made else name, thing)]
    for key, member in vars(thing).items():
        if key == "forward":
            entries[0] += f"\nIt is called with `{call_of('', member)}`.\n"
        elif isinstance(member, property) and not key.startswith("_") and member.__doc__:
            entries.append(entry(f"{thing.__name__}.{key}", member))
        elif inspect.isfunction(member) and not key.startswith("_"):
            entries.append(entry(call_of(f"{thing.__name__}.{key}", member), member))
    return entries


def public_things():
    things = {f"nn.{name}": getattr(nn, name) for name in nn.__all__ if name != "init"}
    things |= {f"nn.init.{name}": getattr(nn.init, name) for name in nn.init.__all__}
    return dict(sorted(things.items(), key=lambda item: inspect.getsourcelines(item[1])[1]))


def current_page():
    parts, left = [HEAD], public_things()
    for title, files in SECTIONS.items():
        parts.append(f"## {title}\n")
        for file in files:
            for name in [n for n, thing in left.items() if thing.__module__.endswith(f".{file}")]:
                parts += entries_of(name, left.pop(name))
    assert not left, f"{', '.join(left)} belong to no section"
    parts += ["## Trainer\n", *entries_of("sennit.Trainer", Trainer)]
    parts += ["## Scorer\n", *entries_of("sennit.Scorer", Scorer), entry("sennit.Scores", Scores)]
    return "\n".join(parts)


def test_the_reference_is_current():
    assert PAGE.read_text() == current_page(), "run `make reference`"


def test_the_manual_names_only_what_there_is():
    for page in PAGE.parent.glob("*.md"):
        if page.name != "migration.md":
            assert set(re.findall(r"(?<![\w.])nn\.(\w+)", page.read_text())) <= set(nn.__all__), (
                page
            )


if __name__ == "__main__":
    PAGE.write_text(current_page())
