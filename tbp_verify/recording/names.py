"""Names parameters as the script does, from the variables on its call stack."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from tbp_verify.backends.tracking.locations import iterate_user_frames

_MAX_CONTAINER_SIZE = 1000  # a larger container is data


class ScriptNames:
    """The modules and the trainable tensors that the script's variables refer to."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.tensors: dict[int, Tensor] = {}
        self._variables: dict[int, str] = {}

    def scan_stack(self) -> None:
        """Search the frames from the outermost, whose names are the user's own."""
        frames = list(iterate_user_frames())[::-1]
        scopes = [scope for frame in frames for scope in (frame.f_locals, frame.f_globals)]
        variables = [item for scope in scopes for item in scope.items()]
        members = [member for name, value in variables for member in _get_members(name, value)]
        for name, value in (*variables, *members):
            if issubclass(type(value), nn.Module):
                if value not in self.modules:
                    self.modules[value] = name
                    self.tensors |= {id(parameter): parameter for parameter in value.parameters()}
            elif issubclass(type(value), Tensor) and value.is_leaf and value.requires_grad:
                self.tensors[id(value)] = value
                self._variables.setdefault(id(value), name)

    def assign_names(self, parameters: Mapping[int, Tensor]) -> dict[int, str]:
        """Return a unique name for each parameter, in the order of `named_parameters()`.

        The names have a variable as their prefix only if no one module holds every parameter.
        """
        paths = {
            module: {id(p): name for name, p in module.named_parameters() if id(p) in parameters}
            for module in self.modules
        }
        names: dict[int, str] = {}
        # The largest module first, and a module before its wrappers.
        for module in sorted(
            paths, key=lambda m: (-len(paths[m]), sum(map(len, paths[m].values())))
        ):
            prefix = "" if len(paths[module]) == len(parameters) else f"{self.modules[module]}."
            for key, path in paths[module].items():
                names.setdefault(key, prefix + path.replace("_orig_mod.", ""))
        for index, key in enumerate(parameters):
            names.setdefault(key, self._variables.get(key, f"parameter_{index}"))
        counts = Counter(names.values())
        return {
            key: name if counts[name] == 1 else f"{name}_{index}"
            for index, (key, name) in enumerate(names.items())
        }


def _get_members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the entries of a small container, or the attributes of an object such as a trainer."""
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) <= _MAX_CONTAINER_SIZE:
            yield from ((f"{name}.{key}", member) for key, member in items)
    elif not issubclass(type(value), type | ModuleType):
        with suppress(AttributeError):  # bypass `__getattr__`, which may be the user's own
            yield from object.__getattribute__(value, "__dict__").items()
