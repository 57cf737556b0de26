"""The rule that the depot uses today. Run this file to tune it on the training days."""

from functools import partial

import numpy as np
from depot import CHARGER, Depot

import surefoot as sf


def charge(observation, cheap=0.68, kw_per_van=4.0, spare_hours=1.75, shortfall=0.35):
    """Charge while the price is under `cheap` times the night's mean so far, or time runs short.

    Cheap hours are used up to `kw_per_van` for the whole fleet, or to the night's peak if that is
    higher. A van is to be within `shortfall` kWh of full, `spare_hours` before it is due.
    """
    need, hours_left = observation["vans"].T
    _, price, mean_price, peak, fleet = observation["site"]
    need = (need - shortfall).clip(min=0) * observation["plugged_in"]
    urgent = (need - CHARGER * (hours_left - 1 - spare_hours).clip(min=0)).clip(0, CHARGER)
    optional = (need.clip(max=CHARGER) - urgent) * (price < cheap * mean_price)
    room = max(kw_per_van * fleet, peak) - urgent.sum()
    return (urgent + optional * np.clip(room / (optional.sum() + 1e-9), 0, 1)) / CHARGER


def bill_within_limit(values):
    rule = partial(charge, **values)
    result = sf.evaluate(rule, Depot, scenarios="train.csv", limits={"unmet": 3})
    return -result.mean if result.limits["unmet"].within else np.inf


if __name__ == "__main__":
    # Change one value at a time, for as long as that lowers the bill.
    steps = {"cheap": 0.04, "kw_per_van": 0.5, "spare_hours": 0.25, "shortfall": 0.05}
    best = dict(zip(steps, charge.__defaults__, strict=True))
    lowest, has_improved = bill_within_limit(best), True
    while has_improved:
        has_improved = False
        for name, step in [(name, sign * steps[name]) for name in steps for sign in (-1, 1)]:
            tried = best | {name: round(best[name] + step, 2)}
            if (bill := bill_within_limit(tried)) < lowest:
                best, lowest, has_improved = tried, bill, True
    print(f"{best} has a bill of {lowest:.2f} a night")
