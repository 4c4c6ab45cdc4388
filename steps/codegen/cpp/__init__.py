"""Generates each layer's C++, for the host and for microcontrollers."""

LAYER_TEMPLATE = "layer.cpp.j2"  # in templates/cpp
