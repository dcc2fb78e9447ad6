"""Runs Inspect's E2B provider on each kind of configuration, and prints the self-checks that fail."""

# mypy: disable-error-code="import-not-found"

import asyncio
import inspect
import sys
import tempfile
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox import self_check

here = Path(__file__).parent


async def run_self_checks() -> None:
    checks = [(name, check) for name, check in inspect.getmembers(self_check) if name.startswith("test_")]
    for name, check in checks:
        try:
            await asyncio.wait_for(check(sandbox()._sandbox), 300)
        except BaseException as error:  # noqa: BLE001
            print("failed", name)
            print(f"{name}: {error!r:.400}", file=sys.stderr)
    print("checks", len(checks))


@solver  # type: ignore[untyped-decorator]
def read_marker() -> Any:
    async def solve(state: Any, _: Any) -> Any:
        state.output.completion = (await sandbox().exec(["sh", "-c", "echo $(cat marker) $MARKER"])).stdout
        if state.sample_id == "Dockerfile":
            await run_self_checks()
        return state

    return solve


wanted = {"Dockerfile": "from the Dockerfile", "image-compose.yaml": "from an image", "compose.yaml": "from the Dockerfile and Compose"}
samples = [Sample(id=name, input="", target=target, sandbox=("e2b", str(here / name))) for name, target in wanted.items()]
task = inspect_ai.Task(dataset=samples, solver=read_marker(), scorer=includes())
with tempfile.TemporaryDirectory() as logs:
    log = inspect_ai.eval(task, model="mockllm/model", log_dir=logs, display="none")[0]
    assert log.status == "success", log.error.traceback
    for sample in log.samples:
        assert sample.scores["includes"].value == "C", (sample.id, sample.output.completion)
