"""The files that only the import stage reads."""

from ..artifact import Artifact

# The user's files. ir/artifacts.py declares the stage's outputs.
MODEL_FILE = Artifact("model", bytes)
WEIGHTS_FILE = Artifact("weights", bytes)
DATA_FILE = Artifact("data", bytes)
EXTERNAL_PREFIX = "external/"  # of each file that holds an ONNX model's external tensor data

EXTERNAL_FILES = Artifact("files.json", list[str], is_indented=False)  # their paths, relative to the model
