"""For long budgets: the default space, and also the techniques' own settings.

autotune --budget 24h --space search_spaces/wide.py
"""

from optuna.distributions import FloatDistribution

import autotune

space = autotune.Space(
    {
        "warmup.fraction": FloatDistribution(0.002, 0.2, log=True),
        "wsd.decay": FloatDistribution(0.2, 1.0),
        "muon.momentum": FloatDistribution(0.8, 0.98),
        "muon.adam_ratio": FloatDistribution(0.1, 2.5, log=True),
        "adamw.beta2": [0.9, 0.95, 0.99],
    },
    norm_position=["pre_norm", "post_norm"],
    constraints=['norm_position == "pre_norm" or warmup'],
)
