"""Write four years of made-up nights at a depot, as train.csv, validation.csv and test.csv.

A row has a date, how many vehicles come, and the price of a kWh in each hour from 17:00 to 09:00.
"""

import csv
import datetime

import numpy as np

# Dear in the evening and the morning, and cheap at night.
USUAL = np.array([34, 38, 36, 30, 25, 21, 18, 16, 14, 13, 13, 15, 19, 26, 31, 30]) / 100

rng, date = np.random.default_rng(0), datetime.date(2022, 1, 1)
for name, days in {"train": 730, "validation": 365, "test": 365}.items():
    with open(f"{name}.csv", "w", newline="") as file:  # noqa: PTH123
        writer = csv.writer(file)
        writer.writerow(["date", "fleet", *(f"price_{hour}" for hour in range(len(USUAL)))])
        for _ in range(days):
            weather = np.convolve(rng.uniform(-0.2, 0.2, len(USUAL) + 2), np.ones(3), "valid")
            prices = USUAL * (rng.uniform(0.8, 1.2) + weather)
            writer.writerow([date, rng.integers(4, 13), *prices.round(3)])
            date += datetime.timedelta(days=1)
