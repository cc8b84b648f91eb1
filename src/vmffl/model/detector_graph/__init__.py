"""The ONNX graph of `vmffl export --with-detector`, which takes a photograph and gives its faces' embeddings.

`search.py`, `yunet.py`, `cropping.py` and `resizing.py` repeat `vmffl.align` in ONNX Script, a subset of
Python that is compiled to ONNX operators. `assembly.py` joins them with the two networks. `export.py` writes
the file, which `check.py` compares with vmffl's own pipeline. These modules need the `onnx` extra.
"""
