"""What a search has concluded about its final run, in a form that a journal can keep and a report can draw."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.core.normal import Z90
from autotune.search.bayes.encoding import Encoder, Run
from autotune.search.bayes.history import History
from autotune.search.bayes.posterior import Posterior
from autotune.search.bayes.recommend import FinalPlan, Recommender
from autotune.search.problem import Fidelity

_PATH_POINTS = 12

Findings = dict[str, Any]
"""`path` runs from the smallest trial to the final run. `formula`, `baseline` and each of `options` say how much higher
ln(loss) would be with that in place of what was chosen. Every interval is [value, low, high], at 90%."""


def findings(encoder: Encoder, history: History, final: Run, spent: float, stretch: float) -> Findings:
    """With no search, the final run would have had `stretch` times its budget."""
    posterior, recommender = history.posterior, Recommender(encoder, history, spent)
    chosen = FinalPlan(encoder.picks(final[1]), np.array(encoder.offsets(*final)), *final)

    def unsearched(plan: FinalPlan) -> Run:
        growth = math.sqrt(stretch) if encoder.chooses_size else 1.0
        scale = Fidelity(plan.scale.params * growth, plan.scale.tokens * stretch / growth)
        return scale, encoder.settings(scale, plan.picks, plan.offsets)

    def against(run: Run, reference: Run = final) -> list[float]:
        return _difference(posterior, encoder, run, reference)

    centred, rivals = recommender.best_choices(chosen.picks, rounds=0)
    options, scales = [], _path(posterior, encoder, final)
    for rival in rivals:
        at = next(at for at, pick in enumerate(rival.picks) if pick != centred.picks[at])
        choice, trials = encoder.choices[at], int((posterior.finished.picks[:, at] == rival.picks[at]).sum())
        theirs, ours = (choice.options[plan.picks[at]].value for plan in (rival, centred))
        effect = against(rival.run, centred.run)
        options.append({"name": choice.name, "value": theirs, "chosen": ours, "trials": trials, "effect": effect})
    return {
        "path": [_path_point(posterior, encoder, replace(chosen, scale=each)) for each in scales],
        "formula": against(unsearched(recommender.formula)),
        "formula_run": {"params": recommender.formula.scale.params, **recommender.formula.settings},
        "baseline": against(unsearched(recommender.baseline)) if recommender.baseline else None,
        "options": options,
    }


def _path(posterior: Posterior, encoder: Encoder, final: Run) -> list[Fidelity]:
    seen, origin = posterior.finished, encoder.origin
    first = int(seen.compute.argmin())
    params = np.geomspace(origin.params * math.exp(seen.size[first]), final[0].params, _PATH_POINTS)
    tokens = np.geomspace(origin.tokens * math.exp(seen.tokens[first]), final[0].tokens, _PATH_POINTS)
    return [Fidelity(*each) for each in zip(params.tolist(), tokens.tolist(), strict=True)]


def _path_point(posterior: Posterior, encoder: Encoder, plan: FinalPlan) -> dict[str, Any]:
    point = encoder.place([plan.scale], [plan.picks], [plan.offsets])
    loss, offsets = posterior.predict(point), np.quantile(posterior.centres(point)[:, 0], [0.5, 0.05, 0.95], axis=0)
    offsets += np.outer([0.0, -Z90, Z90], np.sqrt(posterior.centre_uncertainty(point)[0]))
    assert loss
    settings = encoder.settings(plan.scale, plan.picks, offsets[0])
    best = {
        numeric.name: [numeric.moved(numeric.rule(plan.scale, settings), each) for each in offsets[:, at].tolist()]
        for at, numeric in enumerate(encoder.numerics)
    }
    return {**vars(plan.scale), "loss": [loss.value, loss.low, loss.high], "best": best}


def _difference(posterior: Posterior, encoder: Encoder, run: Run, reference: Run) -> list[float]:
    points, signs = encoder.points([run, reference]), np.array([1.0, -1.0])
    samples = posterior.predictive(points).samples @ signs
    half = Z90 * math.sqrt(max(0.0, samples.var() + signs @ posterior.effects_covariance(points) @ signs))
    return [float(samples.mean()) + each for each in (0.0, -half, half)]
