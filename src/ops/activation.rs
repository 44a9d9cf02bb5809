//! Activation functions. `cuda/common/activation.cuh` implements them on the GPU.

use std::hint::{black_box, select_unpredictable};

use super::cpu::Accumulator;
use crate::{
    base::{Result, require},
    cpu::simd::dispatch,
};

/// The last step of an [`Epilogue`](super::Epilogue).
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// The identity.
    #[default]
    None,
    /// Replaces negative values with zero.
    Relu,
    /// Multiplies negative values by this slope.
    LeakyRelu(f64),
    /// The logistic function.
    Sigmoid,
    /// `x` times the distribution function of the standard normal distribution.
    Gelu,
    /// The approximation of GELU by `tanh`.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
    /// The hyperbolic tangent.
    Tanh,
    /// Replaces negative values with `alpha * (exp(x) - 1)`, for this `alpha`.
    Elu(f64),
    /// `x * tanh(softplus(x))`.
    Mish,
    /// `x * hardsigmoid(x)`.
    Hardswish,
    /// `(x + 3) / 6`, clamped to the range from 0 to 1.
    Hardsigmoid,
    /// `log(1 + exp(x))`, or `x` if that exceeds 20.
    Softplus,
}

/// `ActivationKind` in `cuda/common/activation.cuh`, which the constant `ACTIVATION` selects.
#[derive(Clone, Copy)]
enum ActivationKind {
    LeakyRelu,
    Sigmoid,
    Gelu,
    GeluTanh,
    Silu,
    Tanh,
    Elu,
    Mish,
    Hardswish,
    Hardsigmoid,
    Softplus,
    /// The number of kinds. It must stay last.
    #[cfg(test)]
    Count,
}

impl Activation {
    /// Returns the kernel variant and its parameter. The identity and ReLU are leaky ReLUs, so that all three
    /// share one compiled kernel.
    fn to_kernel_arguments(self) -> (ActivationKind, f64) {
        match self {
            Self::None => (ActivationKind::LeakyRelu, 1.0),
            Self::Relu => (ActivationKind::LeakyRelu, 0.0),
            Self::LeakyRelu(slope) => (ActivationKind::LeakyRelu, slope),
            Self::Sigmoid => (ActivationKind::Sigmoid, 1.0),
            Self::Gelu => (ActivationKind::Gelu, 1.0),
            Self::GeluTanh => (ActivationKind::GeluTanh, 1.0),
            Self::Silu => (ActivationKind::Silu, 1.0),
            Self::Tanh => (ActivationKind::Tanh, 1.0),
            Self::Elu(alpha) => (ActivationKind::Elu, alpha),
            Self::Mish => (ActivationKind::Mish, 1.0),
            Self::Hardswish => (ActivationKind::Hardswish, 1.0),
            Self::Hardsigmoid => (ActivationKind::Hardsigmoid, 1.0),
            Self::Softplus => (ActivationKind::Softplus, 1.0),
        }
    }

    /// The value of a kernel's constant `ACTIVATION`.
    pub(super) fn kernel_constant(self) -> usize {
        self.to_kernel_arguments().0 as usize
    }

    /// The slope of a leaky ReLU, or the alpha of an ELU.
    pub(super) fn kernel_slope(self) -> f64 {
        self.to_kernel_arguments().1
    }

    /// Returns an error if a parameter is not finite.
    pub(crate) fn check_parameters(self) -> Result<()> {
        let (name, value) = (if matches!(self, Self::Elu(_)) { "alpha" } else { "slope" }, self.kernel_slope());
        require!(value.is_finite(), "{name}", "a finite number", "{value}");
        Ok(())
    }

    /// Applies the activation to `values` on the CPU.
    pub(super) fn apply<A: Accumulator>(self, values: &mut [A]) {
        let (zero, one, constant) = (A::zero(), A::one(), A::from_f64);
        macro_rules! map_values {
            (|$x:ident| $result:expr) => {
                dispatch!(for value in values {
                    let $x = *value;
                    *value = $result;
                })
            };
        }
        match self {
            Self::None => {}
            // Multiplying by a slope of 0 would produce -0, or NaN for an infinite value. The opaque factor of 1 keeps
            // the compiler from using a masked store, which is several times slower on AMD processors.
            Self::Relu | Self::LeakyRelu(0.0) => {
                let factor = black_box(one);
                map_values!(|x| factor * if x < zero { zero } else { x })
            }
            Self::LeakyRelu(slope) => {
                let factor = black_box(one);
                map_values!(|x| x * if x < zero { constant(slope) } else { factor })
            }
            Self::Sigmoid => map_values!(|x| (one + (-x).exp()).recip()),
            Self::Gelu => map_values!(|x| x * x.simd_normal_cdf()),
            // `(1 + tanh(y)) / 2` is `sigmoid(2 y)`.
            Self::GeluTanh => map_values!(|x| {
                let exponent = x * (constant(-1.595_769_121_605_730_8) - constant(0.071_354_816_272_600_25) * x * x);
                x / (one + exponent.simd_exp())
            }),
            Self::Silu => map_values!(|x| x / (one + (-x).simd_exp())),
            Self::Tanh => map_values!(|x| x.simd_tanh()),
            Self::Elu(alpha) => map_values!(|x| select_unpredictable(x < zero, constant(alpha) * x.simd_exp_m1(), x)),
            // `tanh(log(1 + e))` is `n / (n + 2)`, where `n = e (e + 2)`. It rounds to 1 above 20.
            Self::Mish => map_values!(|x| {
                let exponential = x.simd_exp();
                let numerator = exponential * (exponential + constant(2.0));
                if x > constant(20.0) { x } else { x * (numerator / (numerator + constant(2.0))) }
            }),
            Self::Hardswish => map_values!(|x| x * compute_hardsigmoid(x)),
            Self::Hardsigmoid => map_values!(|x| compute_hardsigmoid(x)),
            Self::Softplus => map_values!(|x| select_unpredictable(x > constant(20.0), x, x.simd_exp().simd_ln_1p())),
        }
    }

    /// Replaces `gradients`, those of the results, with the gradients with respect to `inputs`, on the CPU.
    pub(super) fn apply_gradient<A: Accumulator>(self, inputs: &[A], gradients: &mut [A]) {
        let (zero, one, constant) = (A::zero(), A::one(), A::from_f64);
        macro_rules! map_gradients {
            (|$x:ident, $gradient:ident| $result:expr) => {
                dispatch!(for (value, &$x) in gradients.iter_mut().zip(inputs) {
                    let $gradient = *value;
                    *value = $result;
                })
            };
        }
        match self {
            Self::None => {}
            Self::Relu | Self::LeakyRelu(0.0) => {
                let factor = black_box(one);
                map_gradients!(|x, gradient| factor * if x <= zero { zero } else { gradient })
            }
            Self::LeakyRelu(slope) => {
                let factor = black_box(one);
                map_gradients!(|x, gradient| gradient * if x <= zero { constant(slope) } else { factor })
            }
            Self::Sigmoid => map_gradients!(|x, gradient| {
                let sigmoid = compute_sigmoid(x);
                gradient * (sigmoid * (one - sigmoid))
            }),
            Self::Gelu => map_gradients!(|x, gradient| {
                let density = constant(0.398_942_280_401_432_7) * (constant(-0.5) * x * x).simd_exp();
                gradient * (x.simd_normal_cdf() + x * density)
            }),
            Self::GeluTanh => map_gradients!(|x, gradient| {
                let (linear, square_term) =
                    (constant(1.595_769_121_605_730_8), constant(0.071_354_816_272_600_25) * x * x);
                let sigmoid = compute_sigmoid(x * (linear + square_term));
                gradient * (sigmoid + sigmoid * (one - sigmoid) * x * (linear + constant(3.0) * square_term))
            }),
            Self::Silu => map_gradients!(|x, gradient| {
                let sigmoid = compute_sigmoid(x);
                gradient * (sigmoid * (one + x * (one - sigmoid)))
            }),
            Self::Tanh => map_gradients!(|x, gradient| gradient * (one - x.simd_tanh().powi(2))),
            Self::Elu(alpha) => map_gradients!(|x, gradient| {
                gradient * select_unpredictable(x <= zero, constant(alpha) * x.simd_exp(), one)
            }),
            Self::Mish => map_gradients!(|x, gradient| {
                let exponential = x.simd_exp();
                let numerator = exponential * (exponential + constant(2.0));
                let inverse = (numerator + constant(2.0)).recip();
                let slope = (numerator + constant(4.0) * x * (exponential * (exponential + one) * inverse)) * inverse;
                gradient * if x > constant(20.0) { one } else { slope }
            }),
            Self::Hardswish => map_gradients!(|x, gradient| {
                let slope = if x < constant(3.0) { x * constant(1.0 / 3.0) + constant(0.5) } else { one };
                if x <= constant(-3.0) { zero } else { gradient * slope }
            }),
            Self::Hardsigmoid => {
                map_gradients!(|x, gradient| if x.abs() < constant(3.0) {
                    gradient * constant(1.0 / 6.0)
                } else {
                    zero
                })
            }
            Self::Softplus => {
                map_gradients!(
                    |x, gradient| gradient * select_unpredictable(x > constant(20.0), one, compute_sigmoid(x))
                )
            }
        }
    }
}

#[inline(always)]
fn compute_sigmoid<A: Accumulator>(x: A) -> A {
    (A::one() + (-x).simd_exp()).recip()
}

#[inline(always)]
fn compute_hardsigmoid<A: Accumulator>(x: A) -> A {
    ((x + A::from_f64(3.0)) * A::from_f64(1.0 / 6.0)).clamp(A::zero(), A::one())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{KernelKey, assert_compiles};

    #[test]
    fn cuda_implements_every_activation_kind() {
        let constants = ["INPUT_DTYPE", "GROUP_SIZE", "GROUP_STRIDE", "VECTOR_SIZE", "LANES_PER_GROUP", "IS_ALIGNED"];
        let mut keys = Vec::new();
        for path in ["channels/normalize.cu", "channels/normalize_gradient.cu"] {
            let kernel = constants.into_iter().fold(KernelKey::new(path), |key, name| key.with(name, 1));
            let make_key = |kind| kernel.clone().with("NORM", 0).with("ACTIVATION_FUNCTION", kind);
            keys.extend((0..ActivationKind::Count as usize).map(make_key));
        }
        assert_compiles(&keys, &[80]);
    }
}
