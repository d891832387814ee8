"""Calls the techniques that take part in every step."""

from collections.abc import Sequence
from typing import Any

import torch

from autotune.techniques.base import Follower


class Followers:
    def __init__(self, followers: Sequence[Follower], optimizer: Any) -> None:
        self._followers = followers
        if early := [each.before_update for each in followers if each.before_update]:
            step = optimizer.step

            # torch's own hook would run twice where one optimizer's step calls its parent's.
            def step_after_them(*arguments: Any, **options: Any) -> Any:
                with torch.no_grad():
                    for hook in early:
                        hook()
                return step(*arguments, **options)

            optimizer.step = step_after_them

    @torch.no_grad()
    def after_update(self, spent: float) -> None:
        for each in self._followers:
            if each.after_update:
                each.after_update(spent)

    @torch.no_grad()
    def finish(self) -> None:
        for each in self._followers:
            if each.finish:
                each.finish()
