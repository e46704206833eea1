"""Speech in and out."""

import os

# onnxruntime reports its use to its maker, unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
