"""Braid's profiles, as users get them."""

import json
from pathlib import Path

from .job import Runner


def profile_variables(runner: Runner, bundle: Path, name: str) -> dict[str, str]:
    """The variables that `braid env` gives for a profile, less those that load the plugin."""
    command = [str(bundle / "braid"), "env", "--json", "--profile", name]
    variables: dict[str, str] = json.loads(runner.run(command, {}))["environment"]
    loading = ("LD_LIBRARY_PATH", "NCCL_NET", "NCCL_NET_PLUGIN")
    return {key: value for key, value in variables.items() if key not in loading}
