"""Time and memory of the calibrate command on a million rows: 250,000 conversations of four rounds. POSIX only.

python -m bench.big_file
"""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

import collabgap
import transcripts
from bench.calibrators import normalised

if __name__ == "__main__":
    rng, n = np.random.default_rng(0), 250_000
    y, evidence, reports = rng.integers(4, size=n), np.zeros((n, 4)), list[np.ndarray]()
    for _ in range(4):
        evidence += np.eye(4)[y] + rng.normal(size=(n, 4))
        reports.append(collabgap.bias(0.3, 0.5)(normalised(np.exp(evidence)), reports[-1] if reports else None))
    rows = ([i, k + 1, "abcd"[y[i]], *p] for k in range(4) for i, p in enumerate(reports[k].round(4).tolist()))
    with tempfile.TemporaryDirectory() as out:
        transcripts.write(f"{out}/log.csv", ["conversation", "round", "label", "p_a", "p_b", "p_c", "p_d"], rows)
        for name, flags in (("fit", []), ("apply", ["--apply", f"{out}/calibrators.json"])):
            start = time.perf_counter()
            command = [sys.executable, "train.py", "calibrate", f"{out}/log.csv", "--out", out, *flags]
            subprocess.run(command, check=True, capture_output=True)
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
            print(f"{name}: {time.perf_counter() - start:.0f} s, at most {peak:.0f} MB")
