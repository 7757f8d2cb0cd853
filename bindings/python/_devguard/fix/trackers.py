"""Keeps the runs of `devguard fix` out of experiment trackers, by their own variables.

Those that only write files, such as TensorBoard and Aim, need nothing: their files are private.
"""

from urllib.parse import urlsplit

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",  # For comet_ml.start().
    "COMET_AUTO_LOG_DISABLE": "1",  # For comet_ml.Experiment().
    "NEPTUNE_MODE": "offline",  # The one mode that both of its clients know.
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVC_STUDIO_OFFLINE": "true",
}
# Trackio and MLflow have no switch. Without a server they log to files.
_TRACKIO_SERVER = [
    f"TRACKIO_{name}"
    for name in ("SPACE_ID", "SERVER_URL", "DATASET_ID", "BUCKET_ID", "WEBHOOK_URL")
]
_MLFLOW_SERVER = [
    f"MLFLOW_{name}" for name in ("TRACKING_URI", "REGISTRY_URI", "RUN_ID", "EXPERIMENT_ID")
]


def _is_server(uri: str) -> bool:
    scheme = urlsplit(uri.partition("//")[0]).scheme
    return uri == "databricks" or scheme not in ("", "file", "sqlite")


def switched_off(environment: dict[str, str]) -> dict[str, str]:
    has_server = _is_server(environment.get("MLFLOW_TRACKING_URI", ""))
    dropped = _TRACKIO_SERVER + _MLFLOW_SERVER * has_server
    return {name: value for name, value in environment.items() if name not in dropped} | _SWITCHES
