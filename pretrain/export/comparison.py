"""The table that sets a student beside its teacher, for the run's summary and the model card."""

from collections.abc import Mapping

from pydantic import BaseModel

from pretrain.config.probes import METRIC_PREFIX, OF_TEACHER, TEACHER_PREFIX


class Costs(BaseModel):
    parameters: int
    megabytes: float  # Of the weights, in the type that the run keeps them in.
    milliseconds: float


class Comparison(BaseModel):
    student: Costs
    teacher: Costs
    row_count: int  # These two are the shape of the batch that was timed.
    length: int
    threads: int | None  # It is None on a GPU.

    def table(self, held_out: Mapping[str, float]) -> list[list[str]]:
        """`held_out` has the metrics of the student's exported weights, if they were evaluated."""
        student, teacher = self.student, self.teacher
        rows = [
            ("parameters", student.parameters, teacher.parameters, ",.0f"),
            ("megabytes", student.megabytes, teacher.megabytes, ",.1f"),
            ("latency in ms", student.milliseconds, teacher.milliseconds, ",.1f"),
        ]
        for name, value in held_out.items():
            for theirs in (name + OF_TEACHER, TEACHER_PREFIX + name.removeprefix(METRIC_PREFIX)):
                if theirs in held_out:
                    rows.append((name, value, held_out[theirs], ".4f"))
        return [["", "student", "teacher", "ratio"]] + [
            [name, f"{ours:{form}}", f"{theirs:{form}}", f"{ours / theirs:.1%}" if theirs else ""]
            for name, ours, theirs, form in rows
        ]

    @property
    def method(self) -> str:
        device = f"{self.threads} CPU thread{'s' * (self.threads > 1)}" if self.threads else "a GPU"
        return (
            f"The latency is that of transformers' encoder for {self.row_count} texts of "
            f"{self.length} tokens, on {device}, without mixed precision."
        )
