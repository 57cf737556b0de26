"""Reading scenarios, and giving them to an environment."""

import datetime
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers.scenarios import Shop, Tank

import surefoot as sf
from surefoot.envs.factory import make_factory
from surefoot.envs.scenario_files import read_scenarios
from surefoot.envs.scenarios import fit_scenarios

CLEAN = 'name,mass,wet,load\nSüd,1.5,true,"[1, 2]"\nb,2,false,[3]\n'
ROWS = [
    {"name": "Süd", "mass": 1.5, "wet": True, "load": [1, 2]},
    {"name": "b", "mass": 2.0, "wet": False, "load": [3]},
]


def read(content):
    Path("days.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_scenarios("days.csv")


def fit(env, *rows):
    return fit_scenarios(read_scenarios(rows), make_factory(env, {}))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "\nsep=;\n name ; mass;wet;load;\n\nSüd;1,5;TRUE;[1, 2];\n;;;;\nb;2;FALSE;[3];",
        "name\tmass\twet\tload\rSüd\t1.5\tTrue\t[1,2]\rb\t2\tFalse\t[3]\r",
        '{"name": "Süd", "mass": 1.5, "wet": true, "load": [1, 2]}\n\n'
        '{"name": "b", "mass": 2.0, "wet": false, "load": [3]}',
    ],
)
def test_a_file_gives_the_same_however_it_was_saved(content):
    assert repr(read(content)) == repr(ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04", "workbook"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        ("a;b\n1,234;2\n", "Line 2 has 1,234"),
        ("a;b\n1,5;2.000\n", "decimals or thousands"),
        ("a,b\n1,2\n3,N/A\n", "Line 3 has 'N/A'"),
        ("a,b\n1,5,2\n", "Line 2 has 3 cells"),
        ("Title,\na,b\n1,2\n", "no title"),
        ("1,2\n3,4\n", "is a number"),
        ("a,a\n1,2\n", "Two columns"),
        ("a,b\n", "has 0"),
        ("Title\na,b\n1,2\n", "no title"),
        ("a,b\n1,2\n3,\n", "Line 3 has no value for 'b'"),
        ("name,b\nx,2\ny,3\nTotal,5\n", "Line 4 seems to sum up"),
        ('{"a": 1}\n{"a": }', "line 2"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(content, message):
    with pytest.raises(sf.SurefootError, match=message):
        read(content)


def test_a_single_column_may_have_decimal_commas():
    assert read("mass\n1,5\n2\n") == [{"mass": 1.5}, {"mass": 2}]


def test_numbered_columns_fill_an_array_and_the_rest_are_labels():
    row = {"price_2": 5, "price_1": 4, "price_3": 6, "#week": 7, "date": datetime.date(2030, 1, 2)}
    assert fit(Tank, row) == ([{"price": [4, 5, 6]}], ["week 7, 2030-01-02"])

    class Weekly(Shop):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed, options={"price": sum(options["price"])})

    options, labels = fit(Weekly, {"price_0": 1, "site": "North"}, {"price_0": 2})
    assert [own["price"] for own in options] == [[1], [2]]
    assert labels == ["North", "scenario 2"]


@pytest.mark.parametrize(
    ("env", "row", "message"),
    [
        (Shop, {"prize": 2}, "reads nothing.*looks for: price"),
        (Shop, {"price": 2, "fee": 1}, "never reads the option 'fee'"),
        (lambda: gym.make_vec("CartPole-v1", 2, "sync"), {"low": 0, "hihg": 0}, "mean 'high'"),
        (lambda: gym.make_vec("CartPole-v1", 2), {"low": 0, "High": "1"}, "mean 'high'"),
        ("FrozenLake-v1", {"start": 3}, "reads nothing"),
        (Tank, {"level": 1, "bonsu": 1}, "Did you mean 'bonus'"),
        (Tank, {"careless": True}, "constant.*Annotate"),
        (Tank, {"price": [1, 2]}, "needs 3 numbers"),
        (Tank, {"price_0": 1, "price_2": 1}, "leave none out"),
        (Tank, {"level": float("nan")}, "cannot be nan"),
        (Tank, {"wear": 0.5}, "declared as int"),
        (Tank, {"hour": 2}, "overwritten self.hour"),
        (lambda: Tank(careless=True), {"price": [1, 2, 3]}, r'in_scenario\("price"\)'),
        (Tank, {"name": "a"}, "No column"),
    ],
)
def test_a_column_that_would_have_no_effect_is_refused(env, row, message):
    with pytest.raises(sf.SurefootError, match=message):
        fit(env, row)


def test_options_that_are_read_only_in_later_steps_are_accepted():
    class Late(Shop):
        def reset(self, *, seed=None, options=None):
            self.options = options
            return super().reset(seed=seed)

    assert fit(Late, {"fee": 1}).options == [{"fee": 1}]


def test_a_scenario_leaves_nothing_in_a_compiled_env():
    env, fresh = Tank(), Tank()
    env.reset(seed=1, options={"bonus": 9, "price": [1, 2, 3], "level": 10})
    assert env.step(np.zeros(1))[1] == 20
    with pytest.raises(sf.EnvError, match="Only start"):
        env.in_scenario("price")
    assert (env.reset(seed=2)[0] == fresh.reset(seed=2)[0]).all()
    assert env.step(np.ones(1))[1] == fresh.step(np.ones(1))[1]
