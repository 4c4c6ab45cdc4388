"""AMD 7 series."""

from .amd import AmdFamily, format_synthesis_command
from .family import DelayModel


class Xc7(AmdFamily, frozen=True):
    """The 7 series family."""

    synthesis_command = format_synthesis_command("xc7")
    delay_model = DelayModel(2.2, 1.5)


FAMILY = Xc7
