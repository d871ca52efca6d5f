//! The names of the stores that MXNet has.

pub enum BuiltIn {
    Local,
    Dist { synchronous: bool },
}

impl BuiltIn {
    pub fn named(kind: &str) -> Option<Self> {
        match kind.split('_').collect::<Vec<_>>()[..] {
            ["local" | "device"]
            | ["local", "update" | "allreduce", "cpu" | "device"]
            | ["local", "device"] => Some(Self::Local),
            ["dist", ref modes @ ..] => {
                let count = |wanted: &[&str]| modes.iter().filter(|mode| wanted.contains(mode)).count();
                let (timing, device) = (count(&["sync", "async"]), count(&["device"]));
                (timing <= 1 && device <= 1 && timing + device == modes.len())
                    .then(|| Self::Dist { synchronous: !modes.contains(&"async") })
            }
            _ => None,
        }
    }
}
