//! Reads the optimizer of MXNet's C++ package, which arrives in the same command as a pickle.
//!
//! It is one `key=value` line for each parameter, and `opt_type` names the class:
//!
//! ```text
//! lr=0.01f
//! momentum=0.9
//! opt_type=sgd
//! ```

use crate::base::{Result, error};
use crate::optimizer::setting::lookup;
use crate::optimizer::spec::{LEARNING_RATE, Spec};

const TYPE_KEY: &str = "opt_type";

/// One of the package's optimizers.
struct Class {
    name: &'static str,
    /// The rule that makes the same updates.
    rule: &'static str,
    /// The settings in which the class differs from that rule's defaults.
    defaults: &'static [(&'static str, &'static str)],
}

const CLASSES: &[&Class] = &[
    &Class { name: "sgd", rule: "SGD", defaults: &[] },
    &Class { name: "ccsgd", rule: "SGD", defaults: &[] },
    &Class { name: "signum", rule: "Signum", defaults: &[("momentum", "0")] },
    &Class { name: "rmsprop", rule: "RMSProp", defaults: &[("centered", "true")] },
    // The package works out Adam's corrected rate, but gives its operator the plain one.
    &Class { name: "adam", rule: "UncorrectedAdam", defaults: &[] },
    &Class { name: "adagrad", rule: "AdaGrad", defaults: &[] },
    &Class { name: "adadelta", rule: "AdaDelta", defaults: &[] },
];

/// The optimizer that `body` describes, or `None` if `body` is not in this format.
pub fn read(body: &[u8]) -> Option<Result<Spec>> {
    let text = str::from_utf8(body).ok()?;
    let name = text.lines().find_map(|line| line.strip_prefix(TYPE_KEY)?.strip_prefix('='))?;
    Some(read_settings(name, text))
}

fn read_settings(name: &str, text: &str) -> Result<Spec> {
    let class = lookup(TYPE_KEY, name, CLASSES, |class| class.name)?;
    let mut settings = vec![(LEARNING_RATE.name, "0.01")];
    settings.extend(class.defaults);
    for line in text.lines() {
        match line.split_once('=').ok_or_else(|| error!("the line {line:?} is not key=value"))? {
            (TYPE_KEY, _) => {}
            ("lr", value) => settings.push((LEARNING_RATE.name, without_float_suffix(value))),
            (key, value) => settings.push((key, without_float_suffix(value))),
        }
    }
    let settings: Vec<_> = settings.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
    Spec::new(class.rule, &settings)
}

/// The package writes its defaults as C literals, such as `0.f`.
fn without_float_suffix(value: &str) -> &str {
    value.strip_suffix(['f', 'F']).filter(|number| number.parse::<f64>().is_ok()).unwrap_or(value)
}
