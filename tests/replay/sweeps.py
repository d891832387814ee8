"""A small sweep whose best settings are known."""

import math

CELLS = ((1e8, 2e9), (1e8, 4e9), (2e8, 4e9), (2e8, 8e9), (1e9, 2e10))
TARGET = "1B,20B"


def write_sweep(path, best_factor=1.0, target_loss=None):
    """The best rate is `best_factor` times Step Law's; eight times the best has no loss."""
    lines = ["params,tokens,lr,batch_tokens,loss"]
    for params, tokens in CELLS:
        best_lr, best_batch = best_factor * 1.79 * params**-0.713 * tokens**0.307, 0.58 * tokens**0.571
        for lr in (2.0**power for power in range(-15, -3)):
            for batch in (2**power for power in range(15, 22)):
                rise = 0.006 * math.log(lr / best_lr) ** 2 + 0.004 * math.log(batch / best_batch) ** 2
                loss = (1.7 + 400 / params**0.34 + 1500 / tokens**0.35) * (1 + rise)
                if target_loss and (params, tokens) == CELLS[-1]:
                    loss = target_loss(lr, batch)
                lines.append(f"{params},{tokens},{lr},{batch},{'' if lr > 8 * best_lr else loss}")
    path.write_text("\n".join(lines) + "\n")
    return path
