"""Each attribute and function of MuJoCo's that compiled code has, beside the Python bindings.

The rules are applied directly. Numba would take minutes to type a class that names them all.
"""

import copy
import re

import mujoco
import numba
import numpy as np
import pytest
from mujoco.introspect.functions import FUNCTIONS
from numba import types
from numba.core import cgutils

from surefoot.envs.compiled.language import arrays
from surefoot.envs.compiled.language import mujoco_attributes as attributes
from surefoot.envs.compiled.language.emitter import Emitter, Operation, Refusal, Value
from surefoot.envs.compiled.language.mujoco_calls import call_function
from surefoot.envs.compiled.language.mujoco_types import array_at
from surefoot.envs.compiled.physics import functions, named, structs
from surefoot.envs.compiled.physics.objects import DATA, MODEL
from surefoot.envs.compiled.self_type import MujocoStruct

# Each kind has a second object, whose rows do not start where its id says.
XML = named.SAMPLE.replace(
    "</mujoco>",
    """
    <asset><material/><hfield name="more" nrow="3" ncol="2" size="1 1 1 1"/></asset>
    <worldbody><light/><camera/>
      <body pos="3 0 .5"><joint name="ball" type="ball"/><geom name="arm" size=".6"/>
        <body pos="1 0 1"><joint name="hinge"/><geom size=".1"/><site name="hand"/></body>
      </body>
    </worldbody>
    <contact><pair geom1="floor" geom2="arm"/></contact>
    <equality><joint joint1="hinge"/></equality>
    <tendon><fixed><joint joint="hinge" coef="2"/></fixed></tendon>
    <actuator><position joint="hinge"/></actuator>
    <sensor><framequat objtype="site" objname="hand"/></sensor>
    <custom><numeric name="others" data="3 4 5"/></custom>
    <keyframe><key time="2"/></keyframe>
    </mujoco>""",
).replace("<material/>", '<material name="other"/>')


@pytest.fixture
def simulation():
    model = mujoco.MjModel.from_xml_string(XML)
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, 3)
    assert data.ncon
    return {MODEL: model, DATA: data}


def constant(number):
    return cgutils.intp_t(int(number))


def compiled_structs(emitter, simulation):
    def held(struct):
        words = simulation[struct]._address, simulation[MODEL]._address, 0
        made = cgutils.make_anonymous_struct(emitter.builder, list(map(constant, words)))
        return Value(MujocoStruct(struct), made)

    return {struct: held(struct) for struct in simulation}


def view_of(emitter, array):
    address, shape = constant(array.ctypes.data), list(map(constant, array.shape))
    return array_at(emitter, address, numba.from_dtype(array.dtype), shape, writable=True)


def run(rule):
    functions.link()
    operation = Operation(rule)
    numba.njit(lambda: operation(operation))()


def test_the_structs_have_the_layout_that_the_bindings_use(simulation):
    for struct, owner in simulation.items():
        members = structs.bytes_of(struct, owner).view(structs.dtype_of(struct))[0]
        for name, sample in named.arrays_of(struct).items():
            array = getattr(owner, name)
            assert array.dtype == sample.dtype
            assert array.ndim == len(structs.extents_of(struct)[name]), name
            assert not array.size or members[name] == array.ctypes.data, name


def test_each_attribute_is_the_memory_that_the_bindings_give(simulation):
    paths = [(struct, name) for struct in simulation for name in named.arrays_of(struct)]
    paths = [path for path in paths if getattr(simulation[path[0]], path[1]).size]
    extents = {structs.extents_of(struct)[name]: (struct, name) for struct, name in paths}
    paths = [*extents.values(), (MODEL, "opt", "gravity"), (DATA, "contact", "geom")]
    for struct in simulation:
        for kind in named.kinds_of(struct):
            count = getattr(simulation[MODEL], named.KINDS[kind][1])
            ids = range(count) if kind == "joint" else [count - 1]
            paths += [
                (struct, (kind, i), a) for i in ids for a in named.attributes_of(struct, kind)
            ]
    assert {(DATA, ("joint", 1), "qvel"), (MODEL, ("keyframe", 1), "qpos")} <= set(paths)
    found = np.zeros((len(paths), 3), np.int64)

    def rule(emitter):
        owners = compiled_structs(emitter, simulation)
        for row, (struct, *steps) in zip(found, paths, strict=True):
            value = owners[struct]
            for step in steps:
                if isinstance(step, str):
                    value = attributes.get_attribute(emitter, step, value)
                else:
                    index = Value(types.int64, constant(step[1]))
                    value = attributes.call_method(emitter, step[0], value, index)
            builder, members = emitter.builder, arrays.members_of(emitter, value)
            words = builder.ptrtoint(members.data, cgutils.intp_t), *arrays.shape_of(emitter, value)
            for i, word in enumerate(words):
                builder.store(word, constant(row[i:].ctypes.data).inttoptr(word.type.as_pointer()))

    run(rule)
    for row, (struct, *steps) in zip(found, paths, strict=True):
        value = simulation[struct]
        for step in steps:
            is_name = isinstance(step, str)
            value = getattr(value, step) if is_name else getattr(value, step[0])(step[1])
        assert row.tolist() == [value.ctypes.data, *value.shape, 0][:3], (struct, steps)


def arguments_for(name, model, rng):
    """By the names in the bindings' own signature."""
    chosen = {"m": MODEL, "d": DATA, "name": "hand", "seq": "zyx", "type": 6, "geom2": 2, "id": 0}
    chosen |= {"sig": int(mujoco.mjtState.mjSTATE_PHYSICS), "geomid": np.zeros(1, np.int32)}
    chosen["geomgroup"] = np.ones(mujoco.mjNGROUP, np.uint8)
    sizes = {"n": 3, "nr": 2, "nc": 3, "mj_stateSize": mujoco.mj_stateSize(model, chosen["sig"])}
    declared = {own.name: own.type for own in FUNCTIONS[name].parameters}
    arguments = {}
    for own in re.findall(r"[( ](\w+): ", getattr(mujoco, name).__doc__.partition("\n")[0]):
        kind = declared.get(own)
        shape = getattr(kind, "extents", functions.SUPPORTED[name].get(own))
        if own in chosen:
            arguments[own] = chosen[own]
        elif shape:
            shape = [sizes.get(n) or getattr(model, str(n), n) for n in shape]
            arguments[own] = rng.uniform(0.5, 1, shape)
        else:
            arguments[own] = 0.7 if getattr(kind, "name", "") == "mjtNum" else 1
    return arguments


def test_each_function_does_what_the_bindings_do(simulation):
    rng, names = np.random.default_rng(0), list(functions.SUPPORTED)
    calls = {name: arguments_for(name, simulation[MODEL], rng) for name in names}
    in_python, python_calls = {MODEL: copy.copy(simulation[MODEL])}, copy.deepcopy(calls)
    in_python[DATA] = mujoco.MjData(in_python[MODEL])
    mujoco.mj_step(*in_python.values(), 3)
    results = np.zeros(len(names))

    def rule(emitter):
        owners = compiled_structs(emitter, simulation)

        def held(value):
            if isinstance(value, np.ndarray):
                return view_of(emitter, value)
            if isinstance(value, str):
                return owners.get(value) or Value(types.literal(value), None)
            return emitter.constant(value)

        for i, (name, arguments) in enumerate(calls.items()):
            if result := call_function(name, emitter, *map(held, arguments.values())):
                arrays.write_flat(emitter, result, view_of(emitter, results), emitter.constant(i))

    run(rule)
    for result, (name, arguments) in zip(results, python_calls.items(), strict=True):
        given = [in_python.get(x, x) if isinstance(x, str) else x for x in arguments.values()]
        assert result == (getattr(mujoco, name)(*given) or 0), name
        np.testing.assert_equal(calls[name], arguments, name)
    np.testing.assert_array_equal(simulation[DATA].qacc, in_python[DATA].qacc)


def unknown(kind):
    return Emitter().unknown(kind)


M, D = (unknown(MujocoStruct(struct)) for struct in (MODEL, DATA))
ONE, HALF = unknown(types.int64), unknown(types.float64)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda e: call_function("mj_saveModel", e, M), "has no mujoco.mj_saveModel"),
        (lambda e: call_function("mj_step", e, D, M), "m of mj_step must be an MjModel"),
        (lambda e: call_function("mj_step", e, M, D, HALF), "nstep of mj_step must be an int"),
        (lambda e: call_function("mju_zero3", e, unknown(types.float32[::1])), "array of float64"),
        (lambda e: call_function("mju_zero3", e, unknown(types.float64[:, ::1])), r"shape \(3\)"),
        (lambda e: call_function("mj_contactForce", e, M, D, ONE, None), "cannot be None"),
        (lambda e: attributes.get_attribute(e, "qposs", D), "Did you mean 'qpos'"),
        (lambda e: attributes.set_attribute(e, "nq", False, M, ONE), "cannot change it"),
        (lambda e: attributes.set_attribute(e, "geom_bodyid", False, M, ONE), "cannot change it"),
        (lambda e: attributes.set_attribute(e, "mesh_vert", False, M, HALF), "cannot change it"),
        (lambda e: attributes.call_method(e, "bind", D, ONE), "no method bind of MjData"),
    ],
)
def test_the_rest_is_refused(rule, message):
    with pytest.raises(Refusal, match=message):
        rule(Emitter())
