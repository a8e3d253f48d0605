"""Reading back what W&B, MLflow and TensorBoard have stored, in their own formats."""

import json
import sqlite3
import struct
from contextlib import closing
from types import SimpleNamespace

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

_BLOCK, _HEADER = 32768, 7


def wandb_launches(output_dir):
    """What `wandb sync` would upload of each launch, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    launches = []
    paths = (output_dir / "trackers/wandb").glob("offline-run-*/*.wandb")
    for path in sorted(paths):
        launch = SimpleNamespace(rows=[], config={}, exit_code=None)
        for record in map(Record.FromString, _log_entries(path.read_bytes())):
            if record.HasField("run"):
                launch.run = record.run
            elif record.HasField("exit"):
                launch.exit_code = record.exit.exit_code
            elif record.HasField("history"):
                launch.rows.append(_values(record.history.item))
            launch.config |= _values([*record.run.config.update, *record.config.update])
        launches.append(launch)
    return launches


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _log_entries(content):
    """The file is a LevelDB log, in which an entry may be spread over several blocks."""
    position, entry = _HEADER, b""
    while position + _HEADER <= len(content):
        if (room := -position % _BLOCK) < _HEADER and room:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        position += _HEADER + length
        entry += content[position - length : position]
        if kind in (1, 4):  # This is a whole entry, or its last part.
            yield entry
            entry = b""


def mlflow_runs(database):
    """The runs of a local store, oldest first."""
    with closing(sqlite3.connect(database)) as store:

        def select(columns, table, run_id):
            query = f"SELECT {columns} FROM {table} WHERE run_uuid = ? ORDER BY 1"
            return store.execute(query, [run_id]).fetchall()

        runs = store.execute("SELECT run_uuid, name, status, user_id FROM runs ORDER BY start_time")
        return [
            SimpleNamespace(
                name=name,
                status=status,
                user=user,
                points=select("step, key, value", "metrics", run_id),
                parameters=dict(select("key, value", "params", run_id)),
                tags=dict(select("key, value", "tags", run_id)),
            )
            for run_id, name, status, user in runs.fetchall()
        ]


def tensorboard_events(output_dir):
    return EventAccumulator(
        str(output_dir / "tensorboard"), tensor_size_guidance={"text": 0}
    ).Reload()


def tensorboard_texts(output_dir, tag):
    events = tensorboard_events(output_dir).Tensors(tag)
    return {event.step: event.tensor_proto.string_val[0].decode() for event in events}
