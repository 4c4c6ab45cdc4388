"""The prefixes under which the check receives the outputs of earlier stages."""

STREAMLINE_PREFIX = "streamline/"
THRESHOLDS_PREFIX = "thresholds/"  # followed by a layer's identifier and a slash
