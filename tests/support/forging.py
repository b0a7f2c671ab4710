"""Editing a model file without its digest showing it."""

import safetensors.numpy

from deepkernel.serialization import files


def rewrite(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {**file.metadata(), **changes}
    tensors = safetensors.numpy.load_file(path)
    metadata["sha256"] = files._digest(metadata["structure"], tensors)
    safetensors.numpy.save_file(tensors, path, metadata)
