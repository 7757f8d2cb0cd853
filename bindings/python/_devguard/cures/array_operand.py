"""mixed-devices, for a numpy array as the second operand of a GPU tensor's arithmetic."""

import ast
from typing import Any

from _devguard.causes.devices import Devices
from _devguard.causes.scene import Scene
from _devguard.cures.mixed_devices import name_at
from _devguard.source import edits, flow, index
from _devguard.source.edits import Cure
from _devguard.source.frames import Frame


def cure(frames: list[Frame], site: int, tensor: Any) -> Cure:
    scene = Scene(frames)
    found = Cure(statement := index.statement_of(frames[site]))
    if statement and scene.running and site == 0 and (array := statement.argument(0)):
        file = statement.source
        found.names = {"anchor": name_at(scene.running[0], tensor)[0], "stray": ast.unparse(array)}
        device = Devices(scene, str(tensor.device)).at(file, array).device
        if torch := flow.spelling_of(file, "torch", array):
            found.patches = [edits.wrap(file, array, f"{torch}.as_tensor(", f", device={device})")]
    return found
