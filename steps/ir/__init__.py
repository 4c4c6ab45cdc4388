"""The intermediate representation: types, primitives, activations, networks, their verifier and their serialization.

Released drivers store networks and layers as JSON. ``field(name=...)`` and ``tag=...`` keep those keys stable.
"""
