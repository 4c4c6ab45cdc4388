"""AMD UltraScale."""

from .amd import AmdFamily, format_synthesis_command
from .family import DelayModel


class Xcu(AmdFamily, frozen=True):
    """The UltraScale family."""

    synthesis_command = format_synthesis_command("xcu")
    delay_model = DelayModel(1.5, 1.0)


FAMILY = Xcu
