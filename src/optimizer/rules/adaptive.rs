//! Rules that scale each step by the history of squared gradients.

use bytemuck::cast_slice_mut;

use super::adam::moving_average;
use super::{Rule, Sparsity, kernels};
use crate::base::Result;
use crate::optimizer::setting::{flag, number, optional};
use crate::optimizer::update::{Real, Step, Update, round_to_f32};
use crate::tensor::kernels::vectorized;

pub const ADA_GRAD: Rule = Rule {
    sparsity: Sparsity::Lazy,
    ..Rule::new("AdaGrad", &[number("eps", 1e-7).pickled_as("float_stable_eps")], kernels!(ada_grad))
};

fn ada_grad<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [epsilon] = step.settings.first().map(T::of);
    let ([rate, decay], gradient) = ([step.rate, step.decay].map(T::of), step.gradient());
    update.each(|w, g, [history]| {
        let g = gradient(g);
        *history = *history + g * g;
        *w = *w - rate * (g / (*history + epsilon).sqrt() + decay * *w);
    })
}

/// AdaGrad with one history value per row.
pub const GROUP_ADA_GRAD: Rule = Rule {
    is_elementwise: false,
    module: "mxnet.optimizer.contrib",
    sparsity: Sparsity::RowsOnly,
    ..Rule::new(
        "GroupAdaGrad",
        &[number("eps", 1e-5).pickled_as("float_stable_eps")],
        kernels!(group_ada_grad),
    )
};

fn group_ada_grad<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [epsilon] = step.settings.first().map(T::of);
    let (rate, gradient, width) = (T::of(step.rate), step.gradient::<T>(), update.width.max(1));
    update.reserve(1, update.weights.len() / width)?;
    let history: &mut [T] = cast_slice_mut(&mut update.slots[0]);
    let (rows, weights) = (update.rows.unwrap_or_default(), &mut *update.weights);
    vectorized(
        #[inline(always)]
        || {
            for (&row, values) in rows.iter().zip(update.gradient.chunks_exact(width)) {
                let (history, weights) = (&mut history[row as usize], &mut weights[row as usize * width..]);
                // Eight sums side by side, which the compiler may not make of one.
                let (blocks, rest) = values.as_chunks::<8>();
                let add_square = |sum: T, g: T| sum + gradient(g) * gradient(g);
                let sums = blocks.iter().fold([T::zero(); 8], |sums, block| {
                    std::array::from_fn(|lane| add_square(sums[lane], block[lane]))
                });
                let squares = rest.iter().copied().fold(sums.into_iter().fold(T::zero(), T::add), add_square);
                *history = *history + squares / T::of(width as f64);
                let scale = rate / (*history + epsilon).sqrt();
                weights.iter_mut().zip(values).for_each(|(w, &g)| *w = *w - scale * gradient(g));
            }
        },
    );
    Ok(())
}

pub const ADA_DELTA: Rule =
    Rule::new("AdaDelta", &[number("rho", 0.9), number("epsilon", 1e-5)], kernels!(ada_delta));

fn ada_delta<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [rho, epsilon] = step.settings.first();
    let ([epsilon, decay], average, gradient) =
        ([epsilon, step.decay].map(T::of), moving_average(rho), step.gradient());
    update.each(|w, g, [gradients, deltas]| {
        let g = gradient(g);
        average(gradients, g * g);
        let delta = (*deltas + epsilon).sqrt() / (*gradients + epsilon).sqrt() * g;
        average(deltas, delta * delta);
        *w = *w - (delta + decay * *w);
    })
}

pub const RMS_PROP: Rule = Rule {
    learning_rate: 0.001,
    ..Rule::new(
        "RMSProp",
        &[
            number("gamma1", 0.9),
            number("gamma2", 0.9),
            number("epsilon", 1e-8),
            flag("centered", false),
            optional("clip_weights"),
        ],
        kernels!(rms_prop),
    )
};

fn rms_prop<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [gamma1, gamma2, epsilon, centered, bound] = step.settings.first();
    let bound = if bound > 0.0 { bound } else { f64::INFINITY };
    let [rate, gamma2, epsilon, bound] = [step.rate, gamma2, epsilon, bound].map(T::of);
    let (average, gradient) = (moving_average(round_to_f32(gamma1)), step.decayed_gradient());
    if centered == 0.0 {
        return update.each(|w, g, [square]| {
            let g = gradient(g, *w);
            average(square, g * g);
            *w = (*w - rate * (g / (*square + epsilon).sqrt())).clipped(bound);
        });
    }
    update.each(|w, g, [square, mean, velocity]| {
        let g = gradient(g, *w);
        average(square, g * g);
        average(mean, g);
        *velocity = gamma2 * *velocity - rate * g / (*square - *mean * *mean + epsilon).sqrt();
        *w = (*w + *velocity).clipped(bound);
    })
}

pub const FTRL: Rule = Rule {
    learning_rate: 0.1,
    sparsity: Sparsity::Lazy,
    ..Rule::new("Ftrl", &[number("lamda1", 0.01), number("beta", 1.0)], kernels!(ftrl))
};

fn ftrl<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    // A warm-up may start at a rate of zero, which this rule divides by.
    if step.rate == 0.0 {
        return Ok(());
    }
    let [lambda, beta] = step.settings.first().map(T::of);
    let ([rate, decay], gradient) = ([step.rate, step.decay].map(T::of), step.gradient());
    update.each(|w, g, [sum, squares]| {
        let (g, before) = (gradient(g), squares.sqrt());
        *squares = *squares + g * g;
        let after = squares.sqrt();
        *sum = *sum + (g - (after - before) * *w / rate);
        let shrunk = (sum.sign() * lambda - *sum) / ((beta + after) / rate + decay);
        *w = if sum.abs() <= lambda { T::zero() } else { shrunk };
    })
}
