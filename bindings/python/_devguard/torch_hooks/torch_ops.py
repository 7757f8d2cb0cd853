"""The functions behind `torch.ops` that were looked up before the guard could see it happen."""

from collections.abc import Iterator

import torch


def resolved_functions() -> Iterator[tuple[str, object]]:
    operators = torch._ops.OpOverloadPacket, torch._ops.OpOverload
    for namespace in list(vars(torch.ops).values()):
        if not isinstance(namespace, torch._ops._OpNamespace):
            continue
        for packet in list(vars(namespace).values()):
            if not isinstance(packet, torch._ops.OpOverloadPacket):
                continue
            for callable_ in [packet, *vars(packet).values()]:
                if isinstance(callable_, operators):
                    yield packet._qualified_op_name, callable_._op
