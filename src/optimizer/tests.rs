//! The rules' arithmetic is checked against stock MXNet in `tests/test_optimizers.py`.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::rules::RULES;
use super::*;
use crate::tensor::Rows;

fn settings(text: &str) -> Vec<(String, String)> {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn optimizer(name: &str, text: &str) -> Optimizer {
    Optimizer::new(Spec::new(name, &settings(text)).unwrap().into())
}

fn target(weights: &mut [f64]) -> Target<'_> {
    Target { number: 3, name: "fc", shard: 0, dtype: DType::F64, width: 1, weights: cast_slice_mut(weights) }
}

fn apply(optimizer: &Optimizer, weights: &mut [f64], gradient: View, state: &mut State) {
    optimizer.update(target(weights), gradient, state, &Pool::default()).unwrap();
}

fn step(optimizer: &Optimizer, weight: &mut f64, gradient: f64, state: &mut State) -> f64 {
    apply(optimizer, std::slice::from_mut(weight), View::Dense(cast_slice(&[gradient])), state);
    (*weight * 1e9).round() / 1e9
}

#[test]
fn a_settings_change_keeps_the_state_and_a_new_optimizer_drops_it() {
    let first = optimizer("sgd", "learning_rate=1 momentum=0.9");
    let changed =
        first.with_spec(Spec::clone(first.spec()).changed(&settings("clip_gradient=5")).unwrap().into());
    let replaced = optimizer("sgd", "learning_rate=1 momentum=0.9");
    let (mut weight, mut state) = (0.0, State::default());
    let seen = [&first, &first, &changed, &changed, &replaced].map(|o| step(o, &mut weight, 1.0, &mut state));
    assert_eq!(seen, [-1.0, -2.9, -5.61, -9.049, -10.049]);
}

#[test]
fn ranges_give_the_bits_of_a_whole_update() {
    let mut random = fastrand::Rng::with_seed(1);
    for rule in RULES.iter().filter(|rule| rule.is_elementwise) {
        let has_momentum = rule.settings.iter().any(|setting| setting.name == "momentum");
        let [whole, parted] =
            [(); 2].map(|()| optimizer(rule.class, if has_momentum { "momentum=0.9" } else { "" }));
        let (mut expected, mut states) =
            ([(); 101].map(|()| random.f64()), [State::default(), State::default()]);
        let mut weights = expected;
        for _ in 0..3 {
            let gradient = [(); 101].map(|()| random.f64() - 0.5);
            apply(&whole, &mut expected, View::Dense(cast_slice(&gradient)), &mut states[0]);
            let begun = parted.begin(&target(&mut weights), &mut states[1]);
            for (at, range) in (0..).step_by(8 * 37).zip(gradient.chunks(37)) {
                parted
                    .update_range(&begun, target(&mut weights), at, cast_slice(range), &mut states[1])
                    .unwrap();
            }
            assert_eq!(weights, expected, "{}", rule.class);
        }
    }
}

#[test]
fn adam_w_decays_the_weight_apart_from_the_gradient() {
    let adam_w = optimizer("AdamW", "learning_rate=0.1 wd=0.5 epsilon=0");
    let (mut weight, mut state) = (2.0, State::default());
    // With a constant gradient the corrected moments make each step exactly the rate.
    assert_eq!([(); 2].map(|()| step(&adam_w, &mut weight, 7.0, &mut state)), [1.8, 1.61]);
}

#[test]
fn multipliers_find_a_key_by_name() {
    let sgd = optimizer("sgd", "learning_rate=1 wd=1 lr_mult.fc=0.5 wd_mult.fc=0 lr_mult.other=9");
    assert_eq!(step(&sgd, &mut 4.0, 1.0, &mut State::default()), 3.5);
}

#[test]
fn none_removes_the_earlier_multipliers_of_one_kind() {
    let frozen = optimizer("sgd", "learning_rate=1 wd=1 lr_mult.fc=0 wd_mult.fc=0");
    for (changes, expected) in [
        ("lr_mult.other=2", 4.0),
        ("lr_mult=None", 3.0),
        ("lr_mult=None wd_mult=None", -1.0),
        ("lr_mult.fc=2 lr_mult=None", 2.0),
    ] {
        let changed =
            frozen.with_spec(Spec::clone(frozen.spec()).changed(&settings(changes)).unwrap().into());
        assert_eq!(step(&changed, &mut 4.0, 1.0, &mut State::default()), expected, "{changes}");
    }
}

#[test]
fn a_lazy_update_leaves_other_rows_alone() {
    let rows = Rows { ids: vec![1], values: Buffer::copy_of(cast_slice(&[1f64])).unwrap() };
    for (lazy, expected) in [("true", [4.0, 1.0]), ("false", [2.0, 1.0])] {
        let sgd = optimizer("sgd", &format!("learning_rate=1 wd=0.5 lazy_update={lazy}"));
        let mut weights = [4.0; 2];
        apply(&sgd, &mut weights, View::Rows(&rows), &mut State::default());
        assert_eq!(weights, expected);
    }
}

#[test]
fn every_optimizer_and_schedule_survives_its_own_pickle() {
    let schedules = [
        "lr_scheduler=factor lr_scheduler.step=3 lr_scheduler.factor=0.5",
        "lr_scheduler=multifactor lr_scheduler.step=2,5 lr_scheduler.warmup_mode=constant",
        "lr_scheduler=poly lr_scheduler.max_update=9 lr_scheduler.pwr=3 lr_scheduler.warmup_steps=2",
        "lr_scheduler=cosine lr_scheduler.max_update=9",
        "lr_scheduler=factor lr_scheduler.step=468.75 begin_num_update=937.5",
        "lr_scheduler=multifactor lr_scheduler.step=2.5,2.75",
        "",
    ];
    for (rule, schedule) in RULES.iter().zip(schedules.iter().cycle()) {
        let text =
            format!("learning_rate=1e-5 clip_gradient=inf lr_mult.ü\\😀=2 begin_num_update=4 {schedule}");
        let mut spec = Spec::new(rule.class, &settings(&text)).unwrap();
        spec.name_key(7, "line\nbreak".to_owned());
        assert_eq!(format!("{:?}", Spec::from_pickle(&spec.to_pickle()).unwrap()), format!("{spec:?}"));
    }
}

#[test]
fn bad_settings_are_named() {
    for (name, text, fault) in [
        ("sgdd", "", "unknown optimizer \"sgdd\""),
        ("sgd", "beta1=1", "SGD has no setting \"beta1\"; it has momentum"),
        ("sgd", "learning_rate=fast", "learning_rate is \"fast\""),
        ("sgd", "wd=nan", "wd is \"nan\""),
        ("sgd", "lr_scheduler=exp", "unknown lr_scheduler \"exp\""),
        ("sgd", "lr_scheduler=factor", "needs lr_scheduler.step"),
        ("sgd", "lr_scheduler.step=2", "needs an lr_scheduler"),
        ("sgd", "lr_scheduler=multifactor lr_scheduler.step=3,2", "must ascend"),
        ("sgd", "lr_scheduler=factor lr_scheduler.step=0.5", "a number of at least 1"),
        ("sgd", "lr_scheduler=factor lr_scheduler.step=inf", "step is \"inf\""),
        ("sgd", "lr_mult=2", "expected None, or lr_mult.KEY"),
        ("lbsgd", "batch_scale=0", "at least 1"),
        ("groupadagrad", "wd=0.1", "takes no wd"),
    ] {
        let error = Spec::new(name, &settings(text)).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn foreign_pickles_are_refused_by_name() {
    let sgd = String::from_utf8(Spec::new("sgd", &[]).unwrap().to_pickle()).unwrap();
    for (pickle, fault) in [
        ("cbuiltins\nprint\n(Vhello\ntR.".to_owned(), "it calls builtins.print"),
        (
            sgd.replace("mxnet.optimizer.optimizer\nSGD", "__main__\nMine"),
            "unknown optimizer class __main__.Mine",
        ),
        (sgd.replace("Vwd\nF0.0", "Vwd\nVmuch"), "wd is of the wrong type"),
        (sgd[..sgd.len() - 1].to_owned(), "before its STOP"),
        ("\u{80}".to_owned(), "unsupported opcode 0xc2 at byte 0"),
    ] {
        let error = Spec::from_pickle(pickle.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn bad_lines_from_the_cpp_package_are_named() {
    for (body, fault) in [
        ("lr=0.01f\nopt_type=nadam", "unknown opt_type \"nadam\"; expected one of sgd"),
        ("lr=half\nopt_type=sgd", "learning_rate is \"half\""),
        ("beta1=0.9\nopt_type=sgd", "no setting \"beta1\""),
        ("momentum\nopt_type=sgd", "\"momentum\" is not key=value"),
    ] {
        let error = Spec::from_pickle(body.as_bytes()).unwrap_err().to_string();
        assert!(error.contains("C++ package") && error.contains(fault), "{error}");
    }
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_pickle_is_refused_or_usable(
        rule in 0..RULES.len(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&b"(tdlsaRbpgNILFV.\n\\-09e"[..])), 1..4),
    ) {
        let text = "lr_scheduler=poly lr_scheduler.max_update=9 lr_mult.fc=2";
        let mut pickle = Spec::new(RULES[rule].class, &settings(text)).unwrap().to_pickle();
        for (at, byte) in damage {
            *at.get_mut(&mut pickle) = byte;
        }
        match Spec::from_pickle(&pickle) {
            Ok(spec) => {
                let mut state = State::default();
                step(&Optimizer::new(spec.into()), &mut 1.0, 1.0, &mut state);
                prop_assert!(state.updates >= 1);
            }
            Err(error) => prop_assert!(error.to_string().contains("optimizer"), "{}", error),
        }
    }
}
