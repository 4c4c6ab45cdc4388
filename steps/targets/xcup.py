"""AMD UltraScale+."""

from .amd import AmdFamily, format_synthesis_command
from .family import DelayModel


class Xcup(AmdFamily, frozen=True):
    """The UltraScale+ family."""

    synthesis_command = format_synthesis_command("xcup")
    delay_model = DelayModel(1.2, 0.8)


FAMILY = Xcup
