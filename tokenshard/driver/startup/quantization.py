"""Settles what the `quantization` setting means for a checkpoint."""

from tokenshard.api.errors import ConfigError
from tokenshard.weights.on_load import ENCODINGS
from tokenshard.weights.schemes import Schemes


def rounding_on_load(setting: str | None, schemes: Schemes | None, name: object) -> str | None:
    """The setting, if it rounds this checkpoint's weights, or None if they load as they are."""
    if not setting or (schemes and setting in schemes.method_names):
        return None
    if schemes and schemes.declared:
        raise ConfigError(
            f"quantization={setting!r}: the method of {name} is {schemes.method!r}, and quantised "
            "weights are not converted; leave the setting out, or give a float checkpoint"
        )
    if setting not in ENCODINGS:
        raise ConfigError(
            f"quantization={setting!r}: {name} is not quantised, and only "
            f"{' and '.join(ENCODINGS)} can be applied as it loads"
        )
    return setting
