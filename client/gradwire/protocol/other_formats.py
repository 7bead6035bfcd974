"""Recognizes the files that people mistake for safetensors, and says what to do with each."""

import re

_CONVERT = "Load it where you trust it, and write its tensors with safetensors' save_file."
_KINDS = {
    rb"PK\x03\x04": f"It is a zip archive, such as torch's .bin or .pt, or an .npz. {_CONVERT}",
    rb"\x80[\x02-\x05]": f"It is a pickle, such as torch's older .bin or .pt. {_CONVERT}",
    rb"\x89HDF": f"It is an HDF5 file, such as Keras's .h5. {_CONVERT}",
    rb"\x93NUMPY": f"It is a NumPy .npy file. {_CONVERT}",
    rb"GGUF": "It is a GGUF file. Use the model's safetensors release.",
    rb"version ": "It is a Git LFS pointer. Fetch the real file with: git lfs pull",
    rb"(?i)\s*<(!doc|html)": "It is a web page. Download the file itself, and follow redirects.",
    rb'\{\s*("|\Z)': (
        "It is JSON. If it is the index of a sharded model, save the model as one file, as with "
        'save_pretrained(folder, max_shard_size="100GB").'
    ),
}


def other_format(start: bytes) -> str | None:
    """What a file with these first 8 bytes is, if it is a known kind other than safetensors."""
    if start[4:8] == bytes(4):  # A header's length, whose low bytes may look like anything.
        return None
    return next((advice for magic, advice in _KINDS.items() if re.match(magic, start)), None)
