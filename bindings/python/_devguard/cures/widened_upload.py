"""widened-upload: moves the data before it is cast."""

import ast

from _devguard.cures import uploads
from _devguard.source import edits
from _devguard.source.index import Span, statement_at


def cure(site: Span | None, cause: Span | None, **_: object) -> edits.Cure:
    upload, cast = statement_at(site), statement_at(cause)
    message = (
        "The data is widened on the CPU, so the upload is larger than it need be. Upload first."
    )
    if upload and cast and (device := uploads.earlier_device(cast, upload)):
        match cast.focus:
            # These casts also choose the device, and would bring the data back.
            case ast.Call(ast.Attribute(attr=name)) as call if name not in ("type", "type_as"):
                patch = edits.rename(cast.source, call, f"to({device}).{name}")
                return edits.Cure(upload, message, [patch + uploads.drop_move(cast, upload)])
    return edits.Cure(upload, message)
