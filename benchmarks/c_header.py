"""The time and the size of an exported C header's `policy_act`, beside `Policy.step`."""

import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
from machine import describe, header, row

import surefoot as sf

CALLS = 50_000
NETWORKS = {
    "The default, 128-128": sf.MLP(),
    "32-32": sf.MLP(actor_layers=(32, 32)),
    "The default GRU": sf.Recurrent(),
}

WRAPPER = """
#include "policy.h"

int act(const float *observation, float *action)
{
#ifdef POLICY_STATE_SIZE
    static float state[POLICY_STATE_SIZE];
    return policy_act(observation, action, state);
#else
    return policy_act(observation, action);
#endif
}
"""
TIMER = f"""
#include <stdio.h>
#include <time.h>

int act(const float *observation, float *action);

int main(void)
{{
    float observation[17] = {{0}}, action[6];
    clock_t began = clock();
    for (int i = 0; i < {CALLS}; i++) {{
        observation[i % 17] = (float)(i % 13) / 13;
        if (act(observation, action)) return 1;
    }}
    printf("%f", (double)(clock() - began) / CLOCKS_PER_SEC);
}}
"""


def main() -> None:
    print(describe("gymnasium"))
    header("Actor for Walker2d", "Header", "Code and constants", "A call", "`Policy.step`")
    for name, network in NETWORKS.items():
        policy = sf.train("Walker2d-v5", network=network, steps=4_096, verbose=False).policy
        with tempfile.TemporaryDirectory() as folder:

            def output(command: str, folder: str = folder) -> str:
                return subprocess.check_output(command.split(), cwd=folder, text=True)

            sf.export(policy, path := Path(folder, "policy.h"))
            Path(folder, "act.c").write_text(WRAPPER, "utf-8")
            Path(folder, "timer.c").write_text(TIMER, "utf-8")
            output("cc -std=c99 -O2 -c act.c")
            output("cc -O2 timer.c act.o -o timer -lm")
            sizes = path.stat().st_size, int(output("size act.o").splitlines()[1].split()[0])
            in_c = min(float(output("./timer")) for _ in range(3))
        timer = timeit.Timer("step(x)", globals={"step": policy.step, "x": np.zeros(17)})
        times = in_c, min(timer.repeat(3, CALLS))
        row(
            name,
            *(f"{n / 1e3:.0f} kB" for n in sizes),
            *(f"{1e6 * t / CALLS:.1f} µs" for t in times),
        )


if __name__ == "__main__":
    main()
