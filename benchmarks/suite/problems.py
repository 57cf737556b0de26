"""The suite's problems by name. A recipe is tuned on one half, and judged on the other."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
from suite import operations, reaching, regulation, sparse, third_party

TUNE, HELD_OUT = HALVES = "tune", "held_out"


class Problem(NamedTuple):
    """`controller` maps an observation to an action. One with a memory is a class of such maps."""

    factory: Callable[[], gym.Env]
    half: str
    controller: Callable[..., Any]
    episodes: int  # of an evaluation


PROBLEMS = {
    "sliding_point": Problem(reaching.SlidingPoint, TUNE, reaching.control_sliding_point, 100),
    "ferry": Problem(sparse.Ferry, TUNE, sparse.control_ferry, 100),
    "inventory": Problem(operations.Inventory, TUNE, operations.control_inventory, 100),
    "scheduling": Problem(operations.Scheduling, TUNE, operations.control_scheduling, 100),
    "heater": Problem(regulation.Heater, TUNE, regulation.control_heater, 100),
    "dm_reacher": Problem(third_party.make_dm_reacher, TUNE, third_party.control_dm_reacher, 20),
    "parking": Problem(reaching.Parking, HELD_OUT, reaching.control_parking, 100),
    "key_and_door": Problem(sparse.KeyAndDoor, HELD_OUT, sparse.control_key_and_door, 100),
    "battery": Problem(operations.Battery, HELD_OUT, operations.control_battery, 100),
    "barge": Problem(regulation.Barge, HELD_OUT, regulation.control_barge, 20),
    "lane_keeping": Problem(
        third_party.make_lane_keeping, HELD_OUT, third_party.control_lane_keeping, 20
    ),
    "bipedal_walker": Problem(
        third_party.make_bipedal_walker, HELD_OUT, third_party.WalkerController, 20
    ),
}
