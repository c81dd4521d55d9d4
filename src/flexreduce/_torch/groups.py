"""What only torch's private tables say about a process group."""

import torch.distributed as dist


def is_registered(group: dist.ProcessGroup) -> bool:
    """False for a group that has been destroyed, or that was made by hand. Neither has a store."""
    return group in dist.distributed_c10d._world.pg_map


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def tcp_store_under(store: dist.Store) -> dist.TCPStore | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None
