"""pretrain verify"""

import io
import json
from argparse import Namespace
from typing import Any

from pretrain.cli.common import check_and_prepare, checking_config, config_source
from pretrain.cli.launching import as_environment, placement_of
from pretrain.config.schema import Config
from pretrain.distributed.environment import join_group, launched_rank
from pretrain.errors import STOPPED, PretrainError
from pretrain.launcher.launch import launch, run_module
from pretrain.launcher.placement import Placement
from pretrain.verify.report import render_table, render_verdict

DEFAULT_WORKER_COUNTS = (2, 3)


def run_verify(arguments: Namespace) -> int:
    source = config_source(arguments)
    with checking_config(source) as config:
        if launched_rank() is not None and arguments.np is None:
            return _verify_as_worker(arguments, config)
        placements = [placement_of(arguments, n) for n in arguments.np or DEFAULT_WORKER_COUNTS]
        for placement in placements:
            placement.check()
        check_and_prepare(config, max(placements, key=lambda p: p.worker_count))
    results = []
    for placement in placements:
        results.append(_launch(arguments, placement, as_environment(source)))
        _print_table(arguments, results[-1])
    return _conclude(arguments, results)


def _verify_as_worker(arguments: Namespace, config: Config) -> int:
    group = join_group()

    from pretrain.verify.run import verify

    result = verify(config, group, arguments.steps)
    if group.rank:
        return 0  # If this worker failed, horovodrun might end worker 0 before it reports.
    _print_table(arguments, result)
    return _conclude(arguments, [result])


def _launch(arguments: Namespace, placement: Placement, settings: dict[str, str]) -> dict[str, Any]:
    words = [arguments.config, *arguments.overrides, "--steps", str(arguments.steps), "--json"]
    output = io.StringIO()
    command = [*run_module("pretrain"), "verify", *words]
    if launch(placement, command, stdout=output, environment=settings) == STOPPED:
        raise KeyboardInterrupt
    for line in output.getvalue().splitlines():
        if line.startswith('{"passed"'):
            return dict(json.loads(line)["results"][0])
    raise PretrainError(
        f"the {placement.worker_count} workers stopped before they had compared anything. "
        "Their error is above."
    )


def _print_table(arguments: Namespace, result: dict[str, Any]) -> None:
    if not arguments.json:
        print(f"\n{render_table(result)}\n", flush=True)


def _conclude(arguments: Namespace, results: list[dict[str, Any]]) -> int:
    passed = all(result["passed"] for result in results)
    report = {"passed": passed, "results": results}
    print(json.dumps(report) if arguments.json else render_verdict(results), flush=True)
    return 0 if passed else 1
