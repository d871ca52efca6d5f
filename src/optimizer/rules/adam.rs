//! Rules that keep running averages of the gradient and of its size.

use super::{Rule, Sparsity, kernels};
use crate::base::Result;
use crate::optimizer::setting::{Setting, flag, number};
use crate::optimizer::update::{Real, Step, Update, round_to_f32};

const BETA1: Setting = number("beta1", 0.9);
const BETA2: Setting = number("beta2", 0.999);
const EPSILON: Setting = number("epsilon", 1e-8);

/// Moves `average` towards `value`, keeping the share `beta` of the old.
pub fn moving_average<T: Real>(beta: f64) -> impl Fn(&mut T, T) + Copy {
    let [kept, fresh] = [beta, 1.0 - beta].map(T::of);
    move |average, value| *average = kept * *average + fresh * value
}

pub const ADAM: Rule = Rule {
    learning_rate: 0.001,
    sparsity: Sparsity::Lazy,
    ..Rule::new("Adam", &[BETA1, BETA2, EPSILON, flag("lazy_update", true)], kernels!(adam))
};

fn adam<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [beta1, beta2] = step.settings.first();
    let rate = step.rate * (1.0 - beta2.powf(step.count)).sqrt() / (1.0 - beta1.powf(step.count));
    uncorrected_adam(&Step { rate, ..*step }, update)
}

/// Adam without bias correction, as MXNet's C++ package runs it.
pub const UNCORRECTED_ADAM: Rule =
    Rule { module: "kvscope", class: "UncorrectedAdam", kernels: kernels!(uncorrected_adam), ..ADAM };

fn uncorrected_adam<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [beta1, beta2, epsilon] = step.settings.first();
    let ([rate, epsilon], gradient) = ([step.rate, epsilon].map(T::of), step.decayed_gradient());
    let [first, second] = [beta1, beta2].map(round_to_f32).map(moving_average);
    update.each(|w, g, [mean, variance]| {
        let g = gradient(g, *w);
        first(mean, g);
        second(variance, g * g);
        *w = *w - rate * *mean / (variance.sqrt() + epsilon);
    })
}

/// Adam with the decay applied to the weights, not the gradient (Loshchilov and Hutter, 2019).
pub const ADAM_W: Rule = Rule { module: "kvscope", class: "AdamW", kernels: kernels!(adam_w), ..ADAM };

fn adam_w<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [beta1, beta2, epsilon] = step.settings.first();
    let [rate, unbias, kept, epsilon] = [
        step.rate / (1.0 - beta1.powf(step.count)),
        (1.0 - beta2.powf(step.count)).recip(),
        1.0 - step.rate * step.decay,
        epsilon,
    ]
    .map(T::of);
    let ([first, second], gradient) = ([beta1, beta2].map(moving_average), step.gradient());
    update.each(|w, g, [mean, variance]| {
        let g = gradient(g);
        first(mean, g);
        second(variance, g * g);
        *w = kept * *w - rate * *mean / ((*variance * unbias).sqrt() + epsilon);
    })
}

pub const ADAMAX: Rule =
    Rule { learning_rate: 0.002, ..Rule::new("Adamax", &[BETA1, BETA2], kernels!(adamax)) };

fn adamax<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [beta1, beta2] = step.settings.first();
    let [rate, beta2] = [step.rate / (1.0 - beta1.powf(step.count)), beta2].map(T::of);
    let (first, gradient) = (moving_average(beta1), step.decayed_gradient());
    update.each(|w, g, [mean, peak]| {
        let g = gradient(g, *w);
        first(mean, g);
        *peak = (beta2 * *peak).max(g.abs());
        // A weight that has never had a gradient stays put, where the formula would give 0 / 0.
        *w = *w - rate * *mean / peak.max(T::min_positive_value());
    })
}

pub const NADAM: Rule = Rule {
    learning_rate: 0.001,
    initial_attributes: &[("m_schedule", "F1.0\n")],
    carry: Some(|step, _, product| {
        *product.insert(product.unwrap_or(1.0) * nadam_momentum(step, step.count))
    }),
    ..Rule::new("Nadam", &[BETA1, BETA2, EPSILON, number("schedule_decay", 0.004)], kernels!(nadam))
};

fn nadam_momentum(step: &Step, count: f64) -> f64 {
    let [beta1, _, _, schedule_decay] = step.settings.first();
    beta1 * (1.0 - 0.5 * 0.96f64.powf(count * schedule_decay))
}

fn nadam<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [beta1, beta2, epsilon] = step.settings.first();
    let [now, next] = [step.count, step.count + 1.0].map(|count| nadam_momentum(step, count));
    let [of_gradient, of_mean, unbias, epsilon] = [
        step.rate * (1.0 - now) / (1.0 - step.carried),
        step.rate * next / (1.0 - step.carried * next),
        (1.0 - beta2.powf(step.count)).recip(),
        epsilon,
    ]
    .map(T::of);
    let ([first, second], gradient) = ([beta1, beta2].map(moving_average), step.decayed_gradient());
    update.each(|w, g, [mean, variance]| {
        let g = gradient(g, *w);
        first(mean, g);
        second(variance, g * g);
        *w = *w - (of_gradient * g + of_mean * *mean) / ((*variance * unbias).sqrt() + epsilon);
    })
}

pub const FTML: Rule = Rule::new("FTML", &[number("beta1", 0.6), BETA2, EPSILON], kernels!(ftml));

fn ftml<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    // A warm-up may start at a rate of zero, which this rule divides by.
    if step.rate == 0.0 {
        return Ok(());
    }
    let [beta1, beta2, epsilon] = step.settings.first().map(round_to_f32);
    let ([first, second], gradient) = ([beta1, beta2].map(moving_average), step.decayed_gradient());
    let [bias1, bias2] = [beta1, beta2].map(|beta| T::one() - T::of(beta.powf(step.count)));
    let (scale, [beta1, epsilon]) = (bias1 / T::of(step.rate), [beta1, epsilon].map(T::of));
    update.each(|w, g, [curvature, variance, sum]| {
        let g = gradient(g, *w);
        second(variance, g * g);
        let next = scale * ((*variance / bias2).sqrt() + epsilon);
        first(sum, g);
        *sum = *sum - (next - beta1 * *curvature) * *w;
        *curvature = next;
        *w = -*sum / next;
    })
}
