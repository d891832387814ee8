"""How much each searched setting mattered, by Optuna's PED-ANOVA (Watanabe et al., 2304.10255)."""

import warnings
from collections import Counter
from statistics import median_low

import optuna

from autotune.journal.calls import CallHistory
from autotune.journal.state import RunState
from autotune.search.studies.distributions import distributions_for
from autotune.search.studies.jobs import searched_settings
from autotune.search.studies.log import new_study, quiet_optuna
from autotune.space.values import Settings

FEWEST_TRIALS = 4
_BEST_SHARE, _FEWEST_BEST = 0.2, 2.01


def importance(state: RunState) -> dict[str, float]:
    """The shares add up to 1, and the largest comes first. With too few trials there are none."""
    scored = _of_script(state.calls) if state.calls else _of_jobs(state)
    space = distributions_for([settings for settings, _ in scored], {})
    if len(scored) < FEWEST_TRIALS or not space:
        return {}
    study = new_study(None, state.metric.name, state.metric.higher_is_better)
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(
        target_quantile=max(_BEST_SHARE, _FEWEST_BEST / len(scored))
    )
    with quiet_optuna(), warnings.catch_warnings(action="ignore"):
        for settings, score in scored:
            used = {name: each for name, each in space.items() if name in settings}
            params = {name: settings[name] for name in used}
            study.add_trial(optuna.trial.create_trial(value=score, params=params, distributions=used))
        found = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in found.items()}


def _of_script(history: CallHistory) -> list[tuple[Settings, float]]:
    """Trials compare at a length that half of them reached. One that fell short counts with its last reading."""
    curves = {trial: points for trial in history.trials if (points := history.curve(trial))}
    usual = median_low([points[-1][0] for points in curves.values()] or [0.0])
    nearest = {trial: min(points, key=lambda point: abs(point[0] - usual)) for trial, points in curves.items()}
    return [(history.trials[trial][0].settings, value) for trial, (_, value) in nearest.items()]


def _of_jobs(state: RunState) -> list[tuple[Settings, float]]:
    """Small trials and forks do not compare, so it takes the kind that there are more of."""
    scores = {name: job.score for name, job in state.trials.items() if job.score is not None}
    kinds = {name: (job.kind, job.is_whole_run) for name, job in state.trials.items() if name in scores}
    usual = next(iter(Counter(kinds.values()).most_common(1)), (None,))[0]
    return [(each, scores[name]) for name, each in searched_settings(state).items() if kinds.get(name, 0) == usual]
