"""The model of a session that has `stop` or a solver.

A solver's moves have tests of their own, so they are taken from the live session. The model checks
when a solver may move, what is counted, and that a run ends on its best point.
"""

import numpy as np

from tests.machine.choices import can_solve
from tests.machine.model import Model, is_finite


class GoalModel(Model):
    def __init__(self, settings, params, live):
        """`live()` is the state that has just taken the same gradients."""
        super().__init__(settings, params)
        self.live, self.evaluations = live, None
        self.start_run()

    def start_run(self):
        self.best_loss = self.best = self.workers = None
        self.is_done = self.is_solving = False

    @property
    def has_goal(self):
        return bool(self.settings["stop"] or can_solve(self.settings))

    def change(self, changes):
        old, had_goal = self.settings, self.has_goal
        super().change(changes)
        new = self.settings
        differs = {key for key in changes if old[key] != new[key]}
        goes_on = self.is_done and differs & {"stop", "optimizer", "bounds"}
        is_new_solver = can_solve(new) and not can_solve(old)
        if is_new_solver or goes_on or not (had_goal and self.has_goal):
            self.start_run()
        self.is_solving &= can_solve(new) and not differs & {"optimizer", "bounds"}

    def replace_params(self, params):
        super().replace_params(params)
        self.start_run()
        self.evaluations = self.evaluations and 0
        is_lbfgs = self.settings["optimizer"]["name"] == "lbfgs"
        if is_lbfgs or self.settings["stop"] or self.evaluations is not None:
            self.window = []

    @property
    def can_back_off(self):
        is_dropping = self.is_done and self.settings["stop"]
        return bool(is_dropping or (can_solve(self.settings) and self.best is not None))

    def take(self, gradients, send):
        settings, stop = self.settings, self.settings["stop"]
        if self.is_done and stop:
            self.end_window()
            return "dropped"
        every = [g for each in [*self.window, gradients] for g in each]
        is_bad, weight = not is_finite(every), sum(g.weight for g in every)
        is_full = len(self.window) + 1 >= settings["accumulate"]
        is_lbfgs = settings["optimizer"]["name"] == "lbfgs"
        solves = can_solve(settings) and (is_lbfgs or not any(g.lr for g in gradients))
        if not (is_lbfgs or stop) and self.evaluations is None and self.updates:
            solves &= bool(self.live().ledger.descent)  # It may keep to its plain steps.
        if solves and not is_full:
            self.window, self.step = [*self.window, gradients], self.step + 1
            return "gathered"
        is_followed = self.has_goal and (solves or stop or self.evaluations is not None)
        if not (is_followed and is_full and (weight or is_bad)):
            return super().take(gradients, send)
        is_bad |= self.needs_hessian and any(g.hessian is None for g in every)
        has_loss = not (is_bad or self._lacks_gradients(every))
        if is_bad and (self.is_done or (solves and self.best is None)):
            self.end_window()
            return "dropped"
        if has_loss:
            if self.is_done or (solves and len(gradients) != self.workers):
                self.start_run()
            self.workers = len(gradients)
        is_best = self._count(sum(g.weight * g.loss for g in every) if has_loss else None, weight)
        goes_back = solves and not (self.is_solving or is_best)
        self.is_done = bool(stop and self.evaluations >= stop["max_steps"])
        self.is_done |= solves and bool(self.live().ledger.descent.ending)
        self.is_solving = solves and not self.is_done
        if not (solves or (self.is_done and self.best is not None)):
            return super().take(gradients, send)
        self.end_window()
        self.updates += 1
        moved = self.live().tensors.optimizer.params.astype(float)
        assert not (self.is_done or goes_back) or np.array_equal(moved, self.best)
        if goes_back and not self.is_done:
            self.start_run()
        self.point.move(moved)
        return "ended" if self.is_done else "moved"

    def _count(self, total_loss, weight):
        """Says whether this is the best evaluation."""
        self.evaluations = 1 + (self.updates if self.evaluations is None else self.evaluations)
        if total_loss is not None:
            loss = total_loss if self.settings["reduce"] == "sum" else total_loss / weight
            if self.best_loss is None or loss < self.best_loss:
                self.best_loss, self.best = loss, self.params.copy()
                return True
        return False

    def check(self):
        state = self.live()
        descent = state.ledger.descent
        assert (descent and descent.steps) == self.evaluations
        assert bool(descent and descent.ending) == self.is_done
        assert bool(descent and descent.is_searching) == self.is_solving
        if self.best is None:
            assert not descent or descent.best_loss is None
        else:
            assert np.isclose(descent.best_loss, self.best_loss, rtol=1e-12)
            assert np.array_equal(state.tensors.named["best"], self.best)
