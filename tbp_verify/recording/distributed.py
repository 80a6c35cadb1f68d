"""Averages gradients over the processes of DistributedDataParallel, as the script does."""

from collections.abc import Collection, Iterable
from typing import Any

import torch.distributed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tbp_verify.core.errors import InputError

_UNSUPPORTED_WRAPPERS = {
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "DeepSpeedEngine": "DeepSpeed",
}


def get_process_count() -> int:
    """Return the size of the default process group, or 1 without one."""
    is_initialized = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size()) if is_initialized else 1


def is_main_process() -> bool:
    """Return whether this process has rank 0."""
    return get_process_count() == 1 or bool(torch.distributed.get_rank() == 0)


def find_replicated_parameters(roots: Iterable[nn.Module]) -> dict[int, Tensor]:
    """Return the parameters whose gradients the processes average; none for one process.

    Raises:
        InputError: If the parameters are sharded, or are not under DistributedDataParallel.
    """
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
    for module in modules:
        for cls in type(module).__mro__:
            if name := _UNSUPPORTED_WRAPPERS.get(cls.__name__):
                raise InputError(
                    f"cannot follow {name}, which shards and frees the parameters; record one "
                    "process, or use DistributedDataParallel"
                )
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise InputError("cannot follow nn.DataParallel, which runs in threads; use one device")
    if get_process_count() == 1:
        return {}
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if not wrappers or any(each.process_group.size() != get_process_count() for each in wrappers):
        raise InputError(
            f"cannot follow how {get_process_count()} processes combine their gradients; wrap the "
            "model in DistributedDataParallel on the default group, or record one process"
        )
    return {id(p): p for wrapper in wrappers for p in wrapper.parameters() if p.requires_grad}


def average_in_place(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor by its mean over the processes."""
    if (count := get_process_count()) > 1:
        for tensor in tensors:
            torch.distributed.all_reduce(tensor)
            tensor /= count


def gather_union[Item](items: Collection[Item]) -> list[Item]:
    """Return the items of all processes, in one order, so that their collective calls match."""
    gathered: list[Any] = [list(items)] * get_process_count()
    if len(gathered) > 1:
        torch.distributed.all_gather_object(gathered, list(items))
    return list(dict.fromkeys(item for each in gathered for item in each))
