import inspect

import pytest

import tbp_verify as tv
from tbp_verify import agreement, search, strategies

PUBLIC_FUNCTIONS = {
    agreement: ["agreement", "other_routes"],
    search: ["worst_case", "smallest_uphill"],
    strategies: ["cases", "recipes", "rules", "sequences", "tiny_cases"],
    tv: tv.__all__,
}


def collect_public_callables():
    for module, names in PUBLIC_FUNCTIONS.items():
        for name in names:
            if callable(value := getattr(module, name)) and value is not tv.InputError:
                yield pytest.param(value, id=name)
            members = vars(value).items() if inspect.isclass(value) else ()
            for member_name, member in members:
                if inspect.isfunction(member) and not member_name.startswith("_"):
                    yield pytest.param(member, id=f"{name}.{member_name}")


@pytest.mark.parametrize("value", list(collect_public_callables()))
def test_public_docstring_documents_every_parameter(value):
    assert value.__doc__
    parameters = inspect.signature(value).parameters.keys() - {"self"}
    is_documented = {name: f"{name}: " in value.__doc__ for name in parameters}
    assert is_documented == dict.fromkeys(parameters, True)
