"""The callbacks of every run. To add one, write its file and list it here."""

from pretrain.callbacks.base import Callback, Run
from pretrain.callbacks.divergence import Divergence
from pretrain.callbacks.evaluate import HeldOutText, Samples
from pretrain.callbacks.log import JsonLog, SampleLog, TensorBoardLog
from pretrain.callbacks.overview import Overview
from pretrain.callbacks.performance import IdleGpuWarning, Profiler, Throughput
from pretrain.callbacks.probes import Probes
from pretrain.callbacks.progress import Progress
from pretrain.callbacks.selection import BestModel, EarlyStopping
from pretrain.callbacks.spikes import SpikeWarning
from pretrain.callbacks.step_metrics import NormsByLayer, Window
from pretrain.callbacks.teacher import Teacher
from pretrain.callbacks.trackers.processes import Trackers

# A checkpoint stores each callback's state under its name. The order only arranges the output.
CALLBACKS: dict[str, type[Callback]] = {
    "divergence": Divergence,
    "throughput": Throughput,
    "window": Window,
    "norms_by_layer": NormsByLayer,
    "spikes": SpikeWarning,
    "held_out_text": HeldOutText,
    "probes": Probes,
    "early_stopping": EarlyStopping,
    "samples": Samples,
    "teacher": Teacher,
    "overview": Overview,
    "best_model": BestModel,
    "json_log": JsonLog,
    "sample_log": SampleLog,
    "tensorboard": TensorBoardLog,
    "trackers": Trackers,
    "progress": Progress,
    "idle_gpu": IdleGpuWarning,
    "profiler": Profiler,
}


def build_callbacks(run: Run) -> dict[str, Callback]:
    is_first = run.trainer.group.rank == 0
    return {
        name: each(run) for name, each in CALLBACKS.items() if is_first or each.is_on_every_worker
    }
