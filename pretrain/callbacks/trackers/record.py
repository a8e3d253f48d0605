"""Which record of a tracker belongs to an output folder, and when a launch needs a new one.

No tracker can take back a step that it has got. So a record is continued only if the steps that
it holds are also steps of this launch's run. Those that are taken again are not sent again.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from pretrain.checkpoint.migrate import upgrade_config
from pretrain.checkpoint.resume import first_difference
from pretrain.config.schema import Config
from pretrain.files import write_atomically

Ending = Literal["finished", "stopped", "failed"]
DEFAULT_PROJECT = "horovod-pretrain"


class Tracker(ABC):
    """An open record. The module of a tracker names its subclass `TRACKER`."""

    id: str
    address: str  # Where the user finds the record.
    last_step: int | None = None  # The last step in the record, if the tracker can tell.

    @abstractmethod
    def __init__(
        self, record_id: str | None, name: str, settings: Mapping[str, object], folder: Path
    ) -> None:
        """Continue the record `record_id`, or start a new one. Local files go into `folder`."""

    @abstractmethod
    def send(self, rows: Sequence[Mapping[str, float]]) -> None:
        """The rows are those of metrics.jsonl, so each has a `step`."""

    @abstractmethod
    def end(self, ending: Ending) -> None: ...


class Launch(BaseModel):
    config: dict[str, Any]  # As a checkpoint stores it.
    digests: dict[str, str]  # Of the tokenizer and the training text.
    steps_done: int
    step_count: int


class TrackerRecord(BaseModel):
    """The content of OUTPUT_DIR/trackers/NAME.json."""

    id: str
    last_step: int  # The last step that the tracker has got, or -1.
    had_checkpoint: bool
    launch: Launch  # The last one that wrote to the record.

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1))


def record_to_continue(path: Path, launch: Launch) -> TrackerRecord | None:
    try:
        record = TrackerRecord.model_validate_json(path.read_bytes())
        earlier = Config.model_validate(upgrade_config(record.launch.config))
    except (FileNotFoundError, ValueError, KeyError):
        return None
    config, last_step = Config.model_validate(launch.config), record.last_step
    if launch.steps_done == 0:
        # This is either a requeue before the first checkpoint, or a new run in a cleaned folder.
        free = {"output_dir", "execution"}
        is_same = earlier.model_dump(exclude=free) == config.model_dump(exclude=free)
        is_same &= record.launch.digests == launch.digests
        return record if is_same and not record.had_checkpoint else None
    is_replay_the_same = last_step <= launch.step_count and not first_difference(
        earlier, config, last_step
    )
    return record if last_step <= launch.steps_done or is_replay_the_same else None
