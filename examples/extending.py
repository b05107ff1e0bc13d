"""Search with the layer and the metric of my_parts.py.

On the command line: PYTHONPATH=examples MENNDL_PLUGINS=my_parts menndl fit digits --config examples/extending.toml ...
"""

from pathlib import Path

import my_parts  # noqa: F401

import menndl

menndl.fit("digits", "runs/extended", networks=2, seed=0, config=Path(__file__).with_suffix(".toml"))
print(menndl.networks("runs/extended")[["fitness", "description"]].to_string())
