//! The averages and tests that the rest of the analysis shares.

/// Zero if there are no values.
pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0usize), |(sum, count), value| (sum + value, count + 1));
    sum / count.max(1) as f64
}

/// The variance that a sample suggests.
pub fn variance(values: &[f64]) -> f64 {
    let middle = mean(values.iter().copied());
    values.iter().map(|value| (value - middle).powi(2)).sum::<f64>() / (values.len().max(2) - 1) as f64
}

/// The least value that this share of them do not exceed.
pub fn quantile(values: &mut [f64], share: f64) -> Option<f64> {
    let at = ((share * values.len() as f64).ceil() as usize).max(1) - 1;
    (at < values.len()).then(|| *values.select_nth_unstable_by(at, f64::total_cmp).1)
}

/// The place of the largest value.
pub fn largest(values: impl IntoIterator<Item = f64>) -> usize {
    values.into_iter().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(at, _)| at)
}

/// The middle value, or the lower of the two.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(&mut Vec::from_iter(values), 0.5)
}

/// For each value, the median of the others. A lone value is its own.
pub fn of_the_others(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let middles = [values.len().saturating_sub(2) / 2, values.len().saturating_sub(1) / 2];
    let without = |&value: &f64| {
        let other = |at: usize| sorted.get(at + usize::from(value <= sorted[at])).copied().unwrap_or(value);
        other(middles[0]).midpoint(other(middles[1]))
    };
    values.iter().map(without).collect()
}

/// The mean, after pulling the most extreme 2% at each end in to their neighbours. So one hiccup
/// does not count, and something that happens in one step out of five counts in full.
pub fn steady_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_unstable_by(f64::total_cmp);
    let extreme = if values.len() < 8 { 0 } else { values.len().div_ceil(50) };
    let Some((&least, &most)) = values.get(extreme).zip(values.iter().nth_back(extreme)) else { return 0.0 };
    values.iter().map(|value| value.max(least).min(most)).sum::<f64>() / values.len() as f64
}

/// Whether `excess` is over `threshold` too often and too one-sidedly for chance.
pub fn is_persistent(excess: &[f64], threshold: f64) -> bool {
    let beyond = |sign: f64, level: f64| excess.iter().filter(|&value| sign * value > level).count();
    let is_one_sided = |level: f64| {
        let over = beyond(1.0, level);
        over >= 3 && 20 * over >= excess.len() && over >= 4 * beyond(-1.0, level)
    };
    // Jitter may cross the threshold both ways, and still be small beside a rare long delay.
    let mean = steady_mean(excess.iter().copied()).max(threshold);
    is_one_sided(threshold) || is_one_sided(mean)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_habit_counts_and_a_hiccup_does_not() {
        let habit: Vec<f64> = (0..40).map(|step| if step % 5 == 0 { 80.0 } else { 0.0 }).collect();
        let hiccup: Vec<f64> = (0..40).map(|step| if step == 3 { 900.0 } else { 0.0 }).collect();
        let noise: Vec<f64> = (0..40).map(|step| if step % 3 == 0 { -9.0 } else { 9.0 }).collect();
        assert_eq!([&habit, &hiccup].map(|series| steady_mean(series.clone())), [16.0, 0.0]);
        assert_eq!([&habit, &hiccup, &noise].map(|series| is_persistent(series, 1.0)), [true, false, false]);
    }

    #[test]
    fn jitter_does_not_hide_a_habit() {
        let excess: Vec<f64> = (0..40).map(|step| [80.0, 4.0, -4.0, 3.0, -3.0][step % 5]).collect();
        assert!(is_persistent(&excess, 1.0));
    }
}
