"""built-on-host: has the factory make its tensor on the GPU."""

from _devguard.cures import indices, uploads
from _devguard.source import edits
from _devguard.source.index import Span, keyword_of, statement_at


def cure(
    site: Span | None, cause: Span | None, host_indices: dict[Span, int], **_: object
) -> edits.Cure | None:
    upload, made = statement_at(site), statement_at(cause)
    if host_indices:
        return indices.cure_range(upload, host_indices) if upload else None
    message = (
        "The tensor is filled on the CPU and then uploaded, on every step. Make it on the GPU."
    )
    device = uploads.earlier_device(made, upload) if upload else ""
    if not (upload and made and device and (factory := made.call)):
        return edits.Cure(upload, message)
    patch = edits.set_keyword(made.source, factory, "device", device)
    patch += uploads.drop_move(made, upload)
    # Made on the GPU, a tensor that requires grad would become a leaf.
    return edits.Cure(upload, message, [] if keyword_of(factory, "requires_grad") else [patch])
