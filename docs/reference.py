"""Makes the API reference from the docstrings: python docs/reference.py > docs/reference.md"""

import dataclasses
import importlib
import inspect
import re

MODULES = ["", ".estimators", ".kernels", ".algebras", ".symmetries", ".layers", ".heads"]
MODULES += [
    ".losses",
    ".regularizers",
    ".priors",
    ".training",
    ".gp",
    ".rkhm",
    ".transfer",
    ".linalg",
    ".bounds",
    ".datasets",
]


def signature(function):
    """Without annotations, which the source has."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(
        r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(parameters))
    )


def prose(docstring):
    """Sections such as `Args:` become lists."""
    text = re.sub(r"^(\w+):\n", r"\1:\n\n", inspect.cleandoc(docstring), flags=re.MULTILINE)
    text = re.sub(r"^ {4}([\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def members(cls, listed):
    """The documented ones, less those of a base class that has its own entry."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        member = getattr(cls, name, None)
        is_ours = owner.__module__.startswith("deepkernel") and not name.startswith("_")
        is_covered = any(owner in base.__mro__ for base in cls.__mro__[1:] if base in listed)
        is_ours &= not name.endswith("_request")  # scikit-learn makes and documents these
        is_method = inspect.isroutine(member)
        is_listed = is_ours and not is_covered and (is_method or isinstance(member, property))
        if is_listed and member.__doc__:
            call = signature(member) if is_method else ""
            yield f"**`.{name}{call}`**\n\n{prose(member.__doc__)}"


def entry(name, value, listed):
    if not inspect.isclass(value):
        return [f"### {name}", f"`{name}{signature(value)}`", prose(value.__doc__)]
    bases = [
        f"[{base.__name__}](#{base.__name__.lower()})"
        for base in value.__mro__[1:]
        if base in listed
    ]
    has_call = not (inspect.isabstract(value) or issubclass(value, BaseException))
    is_internal = dataclasses.is_dataclass(value) and "(_" in signature(value.__init__).replace(
        ", ", "("
    )
    call = f"`{name}{signature(value.__init__)}`" if has_call and not is_internal else ""
    heading = " ".join(filter(None, [call, bases and f"Extends {bases[0]}."]))
    return [f"### {name}", heading, prose(value.__doc__), *members(value, listed)]


def page():
    modules = [importlib.import_module(f"deepkernel{name}") for name in MODULES]
    public = {}
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and value.__module__.startswith("deepkernel"):
                public.setdefault(value, (module, name))
    parts = [
        "# API reference",
        "`python docs/reference.py > docs/reference.md` makes this page from the docstrings.",
    ]
    for module in modules:
        parts += [f"## {module.__name__}", prose(module.__doc__)]
        for value, (home, name) in public.items():
            if home is module:
                parts += entry(name, value, public)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
