"""The type checker cannot compare a backend with the protocols, since its types are hidden behind handles."""

import inspect
from typing import get_type_hints

from pipeline.backends.protocols import Backend
from pipeline.backends.select import open_backend
from pipeline.config.validate import validate


def parameters(function):
    return [(name, value.default) for name, value in inspect.signature(function).parameters.items() if name != "self"]


def assert_implements(implementation, protocol):
    for name, method in vars(protocol).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            assert parameters(getattr(implementation, name)) == parameters(method), f"{protocol.__name__}.{name}"
    for name, kind in get_type_hints(protocol).items():
        member = getattr(implementation, name)
        if getattr(kind, "_is_protocol", False):
            assert_implements(member, kind)


def test_a_backend_has_every_member_of_the_protocols(hardware):
    assert_implements(open_backend(validate(hardware.groups()), []), Backend)
