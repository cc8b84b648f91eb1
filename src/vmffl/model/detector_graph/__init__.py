"""The ONNX graph of `vmffl export --with-detector`, which takes a photograph and gives its faces' embeddings.

`detection.py`, `cropping.py` and `resizing.py` repeat `vmffl.align` in ONNX Script, a subset of Python that
is compiled to ONNX operators. `assembly.py` joins them with the two networks, and `export.py` writes the
file and checks it against `vmffl.align`. Importing any of these modules needs the `onnx` extra.
"""
