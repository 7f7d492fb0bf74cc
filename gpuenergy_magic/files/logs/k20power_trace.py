"""Reading K20Power's `.trace` file."""

import re
from dataclasses import replace

import numpy as np

from ...estimate.sensor_profile import SensorProfile
from . import query_csv
from .load_options import LoadOptions
from .log_rows import LogRows
from .log_text import Text

PROFILE_NAME = "k20power"
PROFILE = SensorProfile(
    name="K20Power's formula",
    kind="lag",
    period_s=0.014,
    response_s=0.84,
    timing_error_s=0.03,
    provenance="published",
    reference="Burtscher, Zecena and Zong, GPGPU 2014",
)


def read(text: Text, options: LoadOptions) -> LogRows | None:
    if not any(re.match(r'[\s"]*K20Power \d', line) for line in text.head[:5]):
        return None
    readings = query_csv.read(text, options)
    if readings is None:
        return None
    notes = (re.fullmatch(r'"?(.*?)"?[\s,;]+#([a-z ]+)[\s,;]*', line) for line in text.head[:10])
    facts = {note[2].strip(): note[1].strip() for note in notes if note}
    command = facts.get("command line", "")
    true_w = readings.gpus[0].take("true_power")
    return replace(
        readings,
        host=facts.get("hostname"),
        simulated=command.startswith("GPUENERGY_SIMULATE="),
        highest_true_w=float(np.nan_to_num(true_w).max()),
    )
