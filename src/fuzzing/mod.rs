//! The entry points of the targets in `fuzz/`. Each panics if its input shows a bug.

mod capture;
mod http;
mod links;
mod recovery;
mod tables;
mod trace;

use bytemuck::{cast_slice, cast_slice_mut};

pub use self::capture::capture;
pub use self::http::http;
pub use self::links::links;
pub use self::recovery::recovery;
pub use self::tables::tables;
pub use self::trace::trace;
use crate::base::Pool;
use crate::optimizer::{Optimizer, Spec, State, Target};
use crate::profiler::Config;
use crate::protocol::{Command, ProfilerCommand};
use crate::tensor::{DType, Layout, Shape, View};

/// A pickle that loads must update weights, and must load again from a checkpoint.
pub fn pickle(bytes: &[u8]) {
    let Ok(spec) = Spec::from_pickle(bytes) else { return };
    let optimizer = Optimizer::new(spec.into());
    let (mut weights, mut state) = ([1f32, -2.0, 0.0, 4.0], State::default());
    if optimizer
        .spec()
        .check_layout(&Layout::dense(Shape::new(&[weights.len()]).unwrap(), DType::F32))
        .is_ok()
    {
        for _ in 0..3 {
            let weights = cast_slice_mut(&mut weights);
            let target = Target { number: 0, name: "0", shard: 0, dtype: DType::F32, width: 1, weights };
            let gradient = View::Dense(cast_slice(&[0.5f32; 4]));
            optimizer.update(target, gradient, &mut state, &Pool::default()).unwrap();
        }
    }
    Spec::from_pickle(&optimizer.spec().to_pickle()).unwrap();
}

/// A profiler command as a stock worker writes it must mean the same when one of ours sends it on.
pub fn profiler_config(bytes: &[u8]) {
    let parse = |body: &[u8]| Command::from_code(5, body.to_vec());
    let Ok(Command::Profiler(command)) = parse(bytes) else { return };
    assert_eq!(parse(command.body().as_bytes()), Ok(Command::Profiler(command.clone())));
    let ProfilerCommand::Config(settings) = command else { return };
    let Ok(Config { filename: Some(name), .. }) = Config::parse(&settings) else { return };
    let directory = std::env::temp_dir().canonicalize().unwrap().join("kvscope-fuzz");
    if let Ok(path) = crate::profiler::confine(&directory, &name, "rank0_") {
        assert!(path.starts_with(&directory) && path.iter().all(|part| part != ".."));
    }
}
