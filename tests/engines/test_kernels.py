"""The matrix product for every kind of vector unit, dense layers, and tanh."""

import json
import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
from helpers.runs import train

from surefoot.engines.architecture import DenseArchitecture
from surefoot.engines.compiled.activations import BY_NAME, TANH, activate
from surefoot.engines.compiled.dense import dense_forward
from surefoot.engines.compiled.intrinsics import at, registers_for
from surefoot.engines.compiled.layout import BLOCK, allocate
from surefoot.engines.compiled.matrix import build_product, row_major, store_transposed, transposed
from surefoot.engines.networks import MLP
from surefoot.maths.distributions import Head, HeadKind


@pytest.mark.parametrize("features", ["+avx512f,+avx,+sse2", "-avx512f,+avx", "+sse2", "+neon"])
def test_product_equals_numpy_with_each_tile(features):
    registers = registers_for(features)
    product = build_product(registers)

    @numba.njit
    def run(c, start, a, b, flip):
        rows, columns = c.shape
        left = row_major(at(a, 0), a.shape[1])
        operands = [row_major(at(m, 0), columns) for m in (c, start, b)]
        left = transposed(left) if flip else left
        product(operands[0], operands[1], left, operands[2], rows, columns, len(b))

    rng = np.random.default_rng(0)
    for rows in [*range(1, 20), 64]:
        for vectors in (1, 2, 3, 5, 8, 11):
            depth, columns, flip = rng.integers(1, 40), vectors * registers.lanes, rows % 2 == 0
            a, b, start = (
                rng.standard_normal(shape, np.float32)
                for shape in ((rows, depth), (depth, columns), (rows, columns))
            )
            c = np.full((rows + 1, columns), np.nan, np.float32)
            run(c[:rows], start, a.T.copy() if flip else a, b, flip)
            np.testing.assert_allclose(c[:rows], start + a.astype(float) @ b, atol=2e-5)
            assert np.isnan(c[rows]).all()


def test_store_transposed_writes_the_transpose_and_nothing_else():
    @numba.njit
    def run(target, source):
        operands = [row_major(at(m, 0), m.shape[1]) for m in (target, source)]
        store_transposed(operands[0], operands[1], len(source), source.shape[1])

    for rows, columns in [(1, 1), (3, 20), (8, 8), (17, 5), (19, 29), (32, 64)]:
        source = np.arange(1, rows * columns + 1, dtype=np.float32).reshape(rows, columns)
        target = np.zeros((columns + 2, rows + 2), np.float32)
        run(target, source)
        np.testing.assert_array_equal(target, np.pad(source.T, (0, 2)))


@numba.njit
def run_layers(layers, parameters, block, rows):
    dense_forward(layers, numba.intp(0), len(layers), parameters, at(block, 0), rows)


@pytest.mark.parametrize("activation", BY_NAME)
@pytest.mark.parametrize(
    ("hidden", "outputs"), [((64, 64), 1), ((128, 40), 2), ((150, 9), 6), ((48,), 17), ((), 3)]
)
def test_a_rows_bits_depend_neither_on_its_place_nor_on_the_other_rows(activation, hidden, outputs):
    network = MLP(actor_layers=hidden, activation=activation)
    architecture = DenseArchitecture(5, (Head(HeadKind.GAUSSIAN, outputs),), network)
    rng = np.random.default_rng(0)
    net = allocate(architecture, rng.normal(0, 0.3, architecture.size))
    layers, inputs = (
        net.layers[: net.networks[0]["last"]],
        rng.standard_normal((BLOCK, 5), np.float32),
    )

    def bits(rows):
        net.activations[: rows.size] = rows.ravel()
        run_layers(layers, net.parameters, net.activations, len(rows))
        start, pitch = layers[-1]["output_at"], layers[-1]["pitch"]
        result = net.activations[start : start + len(rows) * pitch].reshape(-1, pitch)
        return result[:, :outputs].view(np.uint32).copy()

    alone = np.concatenate([bits(row[None]) for row in inputs])
    assert len(np.unique(alone, axis=0)) > BLOCK // 2
    for count in range(2, BLOCK + 1):
        chosen = rng.permutation(BLOCK)[:count]
        np.testing.assert_array_equal(bits(inputs[chosen]), alone[chosen])


@numba.njit
def compiled_tanh(x):
    y = x.copy()
    activate(TANH, at(y, 0), len(y))
    return y


def test_tanh_is_accurate_to_float32_rounding():
    x = np.concatenate([np.linspace(-12, 12, 2_000_001), np.geomspace(1e-30, 1e30, 10_000)])
    x = x.astype(np.float32)
    y = compiled_tanh(x)
    np.testing.assert_allclose(y, np.tanh(x.astype(float)), rtol=3 * np.finfo(np.float32).eps)
    assert np.abs(y).max() == 1


def test_tanh_keeps_nan():
    y = compiled_tanh(np.array([np.nan, np.inf, -np.inf] * 20, np.float32))
    np.testing.assert_array_equal(y, [np.nan, 1, -1] * 20)


ELSEWHERE = """
import json, sys, numpy as np, surefoot as sf
from surefoot.engines.compiled.intrinsics import REGISTERS
print(json.dumps([REGISTERS.lanes, sf.load(sys.argv[1]).predict([0.5, -0.5, 2.0]).tolist()]))
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 features")
def test_policy_acts_alike_on_an_older_cpu_with_no_writable_cache(tmp_path):
    policy = train("Pendulum-v1", steps=3000).policy
    policy.save(tmp_path / "policy.safetensors")
    older = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": "+sse2",
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",  # and none is provided
        "NUMBA_CACHE_DIR": "",
    }
    done = subprocess.run(
        [sys.executable, "-c", ELSEWHERE, tmp_path / "policy.safetensors"],
        env=os.environ | older,
        capture_output=True,
        text=True,
        check=True,
    )
    lanes, action = json.loads(done.stdout)
    assert lanes == 4
    assert done.stderr.count("Compiling") == 1
    np.testing.assert_allclose(action, policy.predict([0.5, -0.5, 2.0]), atol=1e-5)
