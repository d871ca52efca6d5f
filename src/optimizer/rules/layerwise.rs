//! Rules for large batches, which scale a key's step by norms taken over the whole value.

use bytemuck::{cast_slice, cast_slice_mut};

use super::adam::moving_average;
use super::sgd::sgd_step;
use super::{Rule, Sparsity, kernels};
use crate::base::{Buffer, Result};
use crate::optimizer::setting::{choice, count, flag, number, optional, updates};
use crate::optimizer::update::{Real, Step, Update, round_to_f32, sum_of_squares};

pub const LARS: Rule = Rule {
    is_elementwise: false,
    sparsity: Sparsity::Lazy,
    // MXNet's LARS divides its keys into groups of `aggregate_num`, so that cannot be 0.
    initial_attributes: &[("last_lr", "N"), ("cur_lr", "N"), ("aggregate_num", "I4\n")],
    // How much the rate has changed since the previous update.
    carry: Some(|_, rate, last| {
        last.replace(rate).filter(|&last| last != 0.0).map_or(1.0, |last| rate / last)
    }),
    ..Rule::new(
        "LARS",
        &[
            number("momentum", 0.0),
            number("eta", 0.001),
            number("eps", 0.0),
            flag("momentum_correction", true),
            flag("lazy_update", true),
        ],
        kernels!(lars),
    )
};

fn lars<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [momentum, eta, epsilon, corrected] = step.settings.first();
    let mut rate = step.rate;
    if !["gamma", "beta", "bias"].iter().any(|suffix| step.name.ends_with(suffix)) {
        let weight = sum_of_squares(update.weights).sqrt();
        let gradient = sum_of_squares(update.gradient).sqrt() * step.rescale.abs();
        if weight > 0.0 && gradient > 0.0 {
            rate *= eta * weight / (gradient + step.decay * weight + epsilon);
        }
    }
    let momentum = if corrected != 0.0 { momentum * step.carried } else { momentum };
    sgd_step(&Step { rate, ..*step }, momentum, update)
}

pub const LAMB: Rule = Rule {
    is_elementwise: false,
    learning_rate: 0.001,
    // This picks the kernel that MXNet uses by default. Its other one rounds differently.
    initial_attributes: &[("aggregate_num", "I45\n")],
    ..Rule::new(
        "LAMB",
        &[
            number("beta1", 0.9),
            number("beta2", 0.999),
            number("epsilon", 1e-6),
            optional("lower_bound"),
            optional("upper_bound"),
            flag("bias_correction", true),
        ],
        kernels!(lamb),
    )
};

fn lamb<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [beta1, beta2, epsilon, lower, upper, corrected] = step.settings.first().map(round_to_f32);
    let bias = |beta: f64| if corrected != 0.0 { T::one() - T::of(beta.powf(step.count)) } else { T::one() };
    let ([bias1, bias2], [epsilon, decay]) = ([beta1, beta2].map(bias), [epsilon, step.decay].map(T::of));
    let ([first, second], gradient) = ([beta1, beta2].map(moving_average), step.gradient());
    update.each(|w, g, [direction, mean, variance]| {
        let g = gradient(g);
        first(mean, g);
        second(variance, g * g);
        *direction = *mean / bias1 / ((*variance / bias2).sqrt() + epsilon) + decay * *w;
    })?;
    let mut weight = sum_of_squares(update.weights).sqrt();
    weight = if lower > 0.0 { weight.max(lower) } else { weight };
    weight = if upper > 0.0 { weight.min(upper) } else { weight };
    let direction = sum_of_squares::<T>(cast_slice_mut(&mut update.slots[0])).sqrt();
    let trust = if weight == 0.0 || direction == 0.0 { 1.0 } else { weight / direction };
    let rate = T::of(step.rate * trust);
    update.each(|w, _, [direction]| *w = *w - rate * *direction)
}

const STRATEGIES: &[&str] = &["linear", "power2", "sqrt", "lars"];

/// SGD on the mean of `batch_scale` gradients, with the rate scaled up to match.
pub const LBSGD: Rule = Rule {
    is_elementwise: false,
    sparsity: Sparsity::Lazy,
    reads_rate_before_counting: true,
    initial_attributes: &[("cumgrads", "(d")],
    ..Rule::new(
        "LBSGD",
        &[
            number("momentum", 0.0),
            updates("batch_scale", 1, 1),
            choice("warmup_strategy", STRATEGIES),
            number("warmup_epochs", 5.0),
            number("updates_per_epoch", 32.0),
            count("init_updates", 0, 0),
            number("num_epochs", 60.0),
        ],
        kernels!(lbsgd),
    )
};

/// Among the rows of a batch, this stands for a dense gradient.
const EVERY_ROW: i64 = -1;

/// The state is the velocity, the batch's sum so far, and the rows that the sum has.
fn lbsgd<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [momentum, batch_scale, _, _, _, earlier] = step.settings.first();
    let count = earlier + step.count_since_start;
    // A batch with a dense gradient keeps no list of rows, so that a checkpoint can hold its state.
    let has_dense = update.slots.len() == 2 && (count - 1.0) % batch_scale != 0.0;
    update.each(|_, g, [_, sum]| *sum = *sum + g)?;
    let mut rows = update.rows.filter(|_| !has_dense).unwrap_or(&[EVERY_ROW]).to_vec();
    update.slots.drain(2..).for_each(|pending| rows.extend_from_slice(cast_slice(&pending)));
    rows.sort_unstable();
    rows.dedup();
    if count % batch_scale != 0.0 {
        if rows.first() != Some(&EVERY_ROW) {
            update.slots.push(Buffer::copy_of(cast_slice(&rows))?);
        }
        return Ok(());
    }
    let (velocity, sum) = update.slots.split_at_mut(1);
    let (sum, width): (&mut [T], _) = (cast_slice_mut(&mut sum[0]), update.width);
    let rows = Some(&rows[..]).filter(|rows| rows.first() != Some(&EVERY_ROW));
    let mut gathered = Vec::new();
    for &row in rows.unwrap_or_default() {
        let values = &mut sum[row as usize * width..][..width];
        gathered.extend_from_slice(values);
        values.fill(T::zero());
    }
    let gradient = if rows.is_some() { &mut gathered[..] } else { sum };
    let rate = step.rate * lbsgd_multiplier(step, count, update.weights, gradient);
    let step = Step { rate, rescale: step.rescale / batch_scale, ..*step };
    let mut slots = vec![std::mem::take(&mut velocity[0])];
    let mut on_mean = Update { weights: update.weights, first: 0, gradient, rows, width, slots: &mut slots };
    let outcome = sgd_step(&step, momentum, &mut on_mean);
    velocity.swap_with_slice(&mut slots);
    gradient.fill(T::zero());
    outcome
}

/// The factor for the rate of the batch that ends with gradient number `count`.
fn lbsgd_multiplier<T: Real>(step: &Step, count: f64, weights: &[T], sum: &[T]) -> f64 {
    let [_, batch_scale, strategy, epochs, per_epoch] = step.settings.first();
    let (warmup, extra) = (epochs * per_epoch, batch_scale - 1.0);
    match STRATEGIES[strategy as usize] {
        "lars" => {
            let (weight, gradient) = (sum_of_squares(weights), sum_of_squares(sum) / batch_scale.powi(2));
            (weight / (gradient + step.decay * weight + 1e-18)).sqrt().clamp(0.01, 100.0)
        }
        _ if count >= warmup => batch_scale,
        "linear" => 1.0 + extra * count / warmup,
        "power2" => 1.0 + extra * (count / warmup).powi(2),
        _ => 1.0 + extra * (count / warmup).sqrt(),
    }
}
