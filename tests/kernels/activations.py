"""Every kind of activation that a family uses."""

from tokenshard.kernels.activation import Activation, Curve

ACTIVATIONS = {
    "swiglu": Activation.SILU,
    "geglu": Activation.GELU,
    "clamped": Activation(Curve.SILU, slope=1.702, limit=1.5, shift=1.0),
    "sigmoid gate": Activation(Curve.SIGMOID),
    "product": Activation(Curve.IDENTITY),
    "gelu": Activation(Curve.GELU_ERF, gated=False),
    "tanh gelu": Activation(Curve.GELU_TANH, gated=False),
    "squared relu": Activation(Curve.SQUARED_RELU, gated=False),
}
