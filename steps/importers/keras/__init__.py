"""Imports Keras and QKeras models as ONNX. Files are read with h5py alone, and no code in them is executed."""
