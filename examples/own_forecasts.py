"""Measure the bias of your own forecasts, repair it, and save the calibrator. This needs only calibrate.py.

python examples/own_forecasts.py    # writes calibrator.json
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # remove this line if calibrate.py is beside this file

import numpy as np

import calibrate

# Replace these with your data: the partner's message, the outcome, and a timid report that anchors on the message.
rng = np.random.default_rng(0)
prev = rng.dirichlet([2, 2, 2], 3000)  # (rows, actions)
belief = np.array([rng.dirichlet(2 * message) for message in prev])  # what the speaker really thinks
y = np.array([rng.choice(3, p=forecast) for forecast in belief])  # (rows,): the correct action
uniform = 1 / 3
p = uniform + 0.4 * (belief - uniform) + 0.3 * (prev - uniform)  # §4's bias, with c = 0.4 and λ = 0.3

train = np.arange(2000)
test = np.arange(2000, 3000)

# If several rows share a question or a person, pass their ids as groups= here and to fit().
bias = calibrate.estimate_bias(p[train], y[train], prev[train])
print(f"estimated bias: confidence = {bias.confidence:.2f}, anchoring = {bias.anchoring:.2f}")

calibrator = calibrate.Calibrator().fit(p[train], y[train], prev[train])  # the paper uses calibrate.MLP()
calibrated = calibrator.predict(p[test], prev[test])

for name, forecast in {"raw": p[test], "calibrated": calibrated}.items():
    probability_of_outcome = forecast[np.arange(len(test)), y[test]]
    print(f"{name} log loss: {-np.log(probability_of_outcome).mean():.3f}")

calibrate.save("calibrator.json", [calibrator])  # calibrate.load gives the list back
print("Wrote calibrator.json.")
