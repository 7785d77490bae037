"""A run's config: every flag of its command, as results.json stores them."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

Config = dict[str, Any]

CHANGE_NO_RESULT = {"device", "workers", "timeout", "max_calls", "out", "models"}


def of(args: Namespace) -> Config:
    """One seed is stored as a number."""
    config = dict(vars(args))
    if isinstance(config.get("seed"), list) and len(args.seed) == 1:
        config["seed"] = args.seed[0]
    return config


def same_experiment(stored: Config, config: Config) -> bool:
    """Whether a stored run differs from this one only in settings that change no result, or that it lacks."""
    legacy = legacy_values(stored.get("encoding"))  # where it lacks one of these, its value is known
    stored = {name: value for name, value in legacy.items() if name in config} | stored
    return all(stored[name] == config.get(name) for name in stored.keys() - CHANGE_NO_RESULT)


def legacy_values(encoding: str | None) -> Config:
    """The settings that some release had no flags for. A stored run that lacks one means this value."""
    return {
        "message_floor": 1e-6,
        "walker": "coordinates",
        "expansion": 4,
        "embedding_scale": 1.0,
        "favour_hard": encoding == "fast",
        "warm_up": 0,
        "final_rate": 0.0,
        "max_gradient": 0.0,
        "weight_decay": 0.0,
        "position_rate": 1.0,
        "easy_chance": 0.05,
    }
