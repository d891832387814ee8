"""How a run stands, read from its files without disturbing it."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.core.errors import RunError
from autotune.io.limits import WHOLE_FILE_BYTES, parse_json
from autotune.io.storage import Storage, is_uri
from autotune.journal.file import JOURNAL, json_lines, read_state
from autotune.run.budget import BudgetSplit
from autotune.run.config import PathLike
from autotune.run.storage.lease import is_held, seems_held
from autotune.run.storage.sync import CURVE


def is_running(run: PathLike) -> bool:
    storage = Storage(run)
    return seems_held(storage) or (not is_uri(run) and is_held(Path(storage.uri)))


def status(run: PathLike) -> dict[str, Any]:
    """`run` is a folder, or a run's URI in storage. Its `status` is a result's, or `running`."""
    storage, state = Storage(run), read_state(run)
    try:
        curve, result = (storage.read(name, WHOLE_FILE_BYTES) for name in (CURVE, "result.json"))
        is_alive = is_running(run)
        silence = max(0.0, time.time() - storage.files(JOURNAL)[JOURNAL].changed)
    except OSError as error:
        raise RunError(f"Cannot read {run}: {error}. Check the path and its access.") from None
    process, committed = state.processes[-1], state.committed
    budget, forecast = BudgetSplit.of_process(process), state.forecast
    spent = sum((state.seconds if budget.main.is_time else state.flops).values())
    total, spent = map(budget.in_given_unit, (budget.total.amount, spent))
    status = state.status or ("running" if is_alive else "interrupted")
    found = {
        "status": status,
        "phase": state.phase if status in ("running", "finished", "searched") else state.working_phase,
        "devices": process.devices,
        "seconds_since_heard": silence,
        "budget": {"unit": budget.given.unit, "total": total, "spent": spent},
        "trials": state.finished_trials,
        "failed_trials": state.failed_trials,
        "faults": state.faults,
        "metric": state.metric.name if committed or state.calls else None,
        "best": state.best_call and {"trial": state.best_call.name, "score": state.best_call.score},
        "forecast": {key: getattr(forecast, key, None) for key in ("value", "low", "high")},
        "training": next(reversed(json_lines(curve or b"")), None),
        "checkpoint_step": state.checkpoint.step if state.checkpoint else None,
        "notes": state.notes,
    }
    with suppress(ValueError, TypeError):
        return found | (parse_json(result or b"") if state.status else {})
    return found
