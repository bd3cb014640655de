"""What a task is built from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from robopolicy.errors import UserError, look_up
from robopolicy.spec import ImageSize

type CameraChoice = Mapping[str, ImageSize] | Iterable[str] | int | None
"""Names, or sizes by name. A number means all that the task has, as squares of that side; None, at its own sizes."""


@dataclass(frozen=True)
class Request:
    name: str
    num_envs: int
    cameras: CameraChoice
    threads: int  # 0 means every core
    settings: dict[str, Any]  # as they were typed; the task checks them

    def cameras_from(self, offered: Mapping[str, ImageSize]) -> dict[str, ImageSize]:
        if isinstance(self.cameras, int):
            return dict.fromkeys(offered, (self.cameras, self.cameras))
        chosen = offered if self.cameras is None else self.cameras
        sizes = {camera: look_up(f"{self.name} camera", camera, offered) for camera in chosen}
        return dict(chosen) if isinstance(chosen, Mapping) else sizes

    def require_no_settings(self) -> None:
        if self.settings:
            raise UserError(f"The task '{self.name}' takes no settings, and was given {', '.join(self.settings)}.")
