//! Gradient descent and its close relatives.

use bytemuck::cast_slice;

use super::{Rule, Sparsity, kernels};
use crate::base::{Buffer, Result};
use crate::optimizer::setting::{flag, number};
use crate::optimizer::update::{Real, Step, Update};

pub const SGD: Rule = Rule {
    sparsity: Sparsity::Lazy,
    ..Rule::new("SGD", &[number("momentum", 0.0), flag("lazy_update", true)], kernels!(sgd))
};

pub const CC_SGD: Rule = Rule { class: "ccSGD", ..SGD };

fn sgd<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [momentum] = step.settings.first();
    sgd_step(step, momentum, update)
}

/// One step of SGD. With momentum it uses the first state array.
pub fn sgd_step<T: Real>(step: &Step, momentum: f64, update: &mut Update<T>) -> Result<()> {
    let (rate, gradient) = (T::of(step.rate), step.gradient());
    let shrink = rate * T::of(step.decay);
    if momentum <= 0.0 {
        return update.each(|w, g, []| *w = *w - (shrink * *w + rate * gradient(g)));
    }
    let momentum = T::of(momentum);
    update.each(|w, g, [velocity]| {
        *velocity = momentum * *velocity - shrink * *w - rate * gradient(g);
        *w = *w + *velocity;
    })
}

pub const NAG: Rule = Rule::new("NAG", &[number("momentum", 0.0)], kernels!(nag));

fn nag<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [momentum] = step.settings.first();
    if momentum <= 0.0 {
        return sgd_step(step, 0.0, update);
    }
    let ([momentum, rate, decay], gradient) = ([momentum, step.rate, step.decay].map(T::of), step.gradient());
    // With a dense gradient MXNet writes the weight in place, so the velocity decays by the new one.
    let in_place = !step.sparse;
    update.each(|w, g, [velocity]| {
        let (g, old, kept) = (gradient(g), *w, momentum * *velocity);
        *w = old - kept + (momentum + T::one()) * (kept - rate * (g + decay * old));
        *velocity = kept - rate * (g + decay * if in_place { *w } else { old });
    })
}

pub const SIGNUM: Rule =
    Rule::new("Signum", &[number("momentum", 0.9), number("wd_lh", 0.0)], kernels!(signum));

fn signum<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [momentum, direct_decay] = step.settings.first().map(T::of);
    let ([rate, decay], gradient) = ([step.rate, step.decay].map(T::of), step.gradient());
    if momentum <= T::zero() {
        return update.each(|w, g, []| *w = (T::one() - rate * decay) * *w - rate * g.sign());
    }
    let fresh = T::one() - momentum;
    update.each(|w, g, [velocity]| {
        *velocity = momentum * *velocity - fresh * decay * *w - fresh * gradient(g);
        *w = (T::one() - rate * direct_decay) * *w + rate * velocity.sign();
    })
}

pub const SGLD: Rule = Rule { is_elementwise: false, ..Rule::new("SGLD", &[], kernels!(sgld)) };

fn sgld<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let ([half_rate, decay], gradient) = ([step.rate / 2.0, step.decay].map(T::of), step.gradient());
    // Every key, shard and step gets noise of its own, and deterministic runs still repeat.
    let sample: &[u8] = cast_slice(&update.weights[..update.weights.len().min(64)]);
    let seed = (step.name, step.shard, step.count.to_bits(), sample);
    let mut random =
        fastrand::Rng::with_seed(std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, seed));
    let mut spare = None;
    // Box and Muller's method, which yields two normal values from two uniform ones.
    let mut noise = move || {
        spare.take().unwrap_or_else(|| {
            let radius = (-2.0 * step.rate * (1.0 - random.f64()).ln()).sqrt();
            let (sine, cosine) = (std::f64::consts::TAU * random.f64()).sin_cos();
            spare = Some(radius * sine);
            radius * cosine
        })
    };
    update.each(|w, g, []| *w = *w - half_rate * (gradient(g) + decay * *w) + T::of(noise()))
}

pub const DCASGD: Rule =
    Rule::new("DCASGD", &[number("momentum", 0.0), number("lamda", 0.04)], kernels!(dcasgd));

fn dcasgd<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let [momentum, lambda] = step.settings.first().map(T::of);
    let ([rate, decay], gradient) = ([step.rate, step.decay].map(T::of), step.gradient());
    if update.slots.is_empty() {
        update.slots.push(Buffer::copy_of(cast_slice(update.weights))?);
    }
    update.each(|w, g, [previous, velocity]| {
        let g = gradient(g);
        *velocity = momentum * *velocity - rate * (g + decay * *w + lambda * g * g * (*w - *previous));
        *previous = *w;
        *w = *w + *velocity;
    })
}

/// Adds the rescaled gradient. MXNet has it for testing stores.
pub const TEST: Rule = Rule { sparsity: Sparsity::Lazy, ..Rule::new("Test", &[], kernels!(accumulate)) };

fn accumulate<T: Real>(step: &Step, update: &mut Update<T>) -> Result<()> {
    let rescale = T::of(step.rescale);
    update.each(|w, g, []| *w = *w + g * rescale)
}
