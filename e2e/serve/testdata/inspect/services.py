"""Runs Inspect's E2B provider on a Compose file of two services, one of which asks the other for a page."""

# mypy: disable-error-code="import-not-found"

import os
import tempfile
from pathlib import Path
from typing import Any

import inspect_ai
from e2b.sandbox_async.commands.command import Commands
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

# Inspect gives some docker commands a fixed ten seconds, which an emulated VM cannot keep to.
slowdown = float(os.environ.get("PADDOCK_TEST_SLOWDOWN", "1"))
run = Commands.run
Commands.run = lambda *args, timeout=60, **more: run(*args, timeout=timeout * slowdown**2, **more)


@solver  # type: ignore[untyped-decorator]
def ask_web() -> Any:
    async def solve(state: Any, _: Any) -> Any:
        await sandbox("web").write_file("/tmp/page", "from the other service")
        state.output.completion = (await sandbox().exec(["wget", "-q", "-O", "-", "http://web/page"])).stdout
        return state

    return solve


compose = str(Path(__file__).parent / "services-compose.yaml")
task = inspect_ai.Task(dataset=[Sample(input="")], solver=ask_web(), sandbox=("e2b", compose))
with tempfile.TemporaryDirectory() as logs:
    log = inspect_ai.eval(task, model="mockllm/model", log_dir=logs, display="none")[0]
    assert log.status == "success", log.error.traceback
    assert log.samples[0].output.completion == "from the other service", log.samples[0].output
