"""Races mgrt against the installed peers, on real models and array programs: `python -m bench`."""

import os
import sys

# Both would report over the network on import. Without this module, OpenVINO uses a silent stub.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
