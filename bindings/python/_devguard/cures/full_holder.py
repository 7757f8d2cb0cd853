"""out-of-memory, for a collection that holds the most: names the line that adds to it."""

from collections.abc import Sequence

from _devguard.cures import adders
from _devguard.cures.gradients import Need
from _devguard.source.edits import Cure, place_of
from _devguard.source.frames import Frame


def cure(
    frames: list[Frame],
    name: str,
    is_graph: bool,
    path: str,
    holder: object,
    owner: object,
    files: Sequence[str],
) -> Cure | None:
    if (adder := adders.find(frames, files, path, owner)) is None:
        return None
    adds = f"{place_of(adder.file.file, adder.node.lineno)} adds to {name}"
    if not is_graph:
        return Cure(None, f"{adds}. Keep only the part that is needed, or move it to the CPU.")
    advice, need = "If no backward pass needs them, detach what is added.", adder.need(frames)
    if need == Need.BACKWARD:
        advice = (
            "If the terms are independent, call backward() on each, and let the gradients add up."
        )
    patch = adder.detach(holder) if need == Need.NONE else []
    return Cure(None, f"{adds}, and keeps the graph of each term. {advice}", [patch])
