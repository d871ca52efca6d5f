//! The update rules. To add one, write its [`Rule`] and its kernel, and list it in [`RULES`].

mod adam;
mod adaptive;
mod layerwise;
mod sgd;

use super::setting::Setting;
use super::update::{Step, Update};
use crate::base::Result;

/// Every optimizer.
pub static RULES: &[&Rule] = &[
    &sgd::SGD,
    &sgd::CC_SGD,
    &sgd::NAG,
    &sgd::SIGNUM,
    &sgd::SGLD,
    &sgd::DCASGD,
    &sgd::TEST,
    &adam::ADAM,
    &adam::ADAM_W,
    &adam::UNCORRECTED_ADAM,
    &adam::ADAMAX,
    &adam::NADAM,
    &adam::FTML,
    &adaptive::ADA_GRAD,
    &adaptive::GROUP_ADA_GRAD,
    &adaptive::ADA_DELTA,
    &adaptive::RMS_PROP,
    &adaptive::FTRL,
    &layerwise::LARS,
    &layerwise::LAMB,
    &layerwise::LBSGD,
];

/// What a rule does with a row-sparse gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sparsity {
    /// It updates every row, taking the missing ones as zero.
    Densified,
    /// It updates only the rows given, unless it has a `lazy_update` setting and that is off.
    Lazy,
    /// As `Lazy`, and it takes no dense values and no weight decay.
    RowsOnly,
}

/// A rule's kernel, compiled for each precision.
#[derive(Debug)]
pub struct Kernels {
    pub single: fn(&Step, &mut Update<f32>) -> Result<()>,
    pub double: fn(&Step, &mut Update<f64>) -> Result<()>,
}

macro_rules! kernels {
    ($kernel:ident) => {
        $crate::optimizer::rules::Kernels { single: $kernel::<f32>, double: $kernel::<f64> }
    };
}
use kernels;

/// Given the step, the rate before multipliers and the number that all keys share, advances that
/// number and returns what the kernel finds in [`Step::carried`].
type Carry = fn(&Step, f64, &mut Option<f64>) -> f64;

/// An optimizer.
#[derive(Debug)]
pub struct Rule {
    /// The Python module and class that a pickle names.
    pub module: &'static str,
    pub class: &'static str,
    /// The default rate.
    pub learning_rate: f64,
    /// The settings beyond those that all optimizers have.
    pub settings: &'static [Setting],
    /// Attributes that a stock server needs in a fresh pickle, with their values as opcodes.
    /// They replace common attributes of the same name.
    pub initial_attributes: &'static [(&'static str, &'static str)],
    pub sparsity: Sparsity,
    /// Whether each element's update needs no other element, so that a value can be updated a range at a time.
    pub is_elementwise: bool,
    pub reads_rate_before_counting: bool,
    pub carry: Option<Carry>,
    pub kernels: Kernels,
}

impl Rule {
    const fn new(class: &'static str, settings: &'static [Setting], kernels: Kernels) -> Self {
        Self {
            module: "mxnet.optimizer.optimizer",
            class,
            learning_rate: 0.01,
            settings,
            initial_attributes: &[],
            sparsity: Sparsity::Densified,
            is_elementwise: true,
            reads_rate_before_counting: false,
            carry: None,
            kernels,
        }
    }
}
