"""Tune PPO with Optuna, which prunes a poor trial through a hook. Needs: pip install optuna."""

import optuna

import surefoot as sf


class Pruning(sf.Hook):
    def __init__(self, trial):
        self.trial, self.pruned = trial, False

    def on_evaluation(self, event):
        self.trial.report(event.evaluation.mean, event.steps)
        if self.trial.should_prune():
            self.pruned = True
            event.stop()


def objective(trial):
    algorithm = sf.PPO(
        learning_rate=trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True),
        n_steps=trial.suggest_categorical("n_steps", [64, 128]),
    )
    pruning = Pruning(trial)
    budget = {"steps": 8_000, "eval_every": 2_000, "eval_episodes": 3, "workers": 1}
    run = sf.train("CartPole-v1", algorithm, hooks=pruning, verbose=False, **budget)
    if pruning.pruned:
        raise optuna.TrialPruned
    return sf.evaluate(run.policy, episodes=5, seed=1_000).mean


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
)
study.optimize(objective, n_trials=8)
# The best of many flatters itself: check these settings on other seeds, with surefoot compare.
print(f"Best settings: {study.best_params}")
