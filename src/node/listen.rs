//! Chooses the address that a node listens at and advertises.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use crate::base::settings::{Role, Settings};
use crate::base::{Context, Result, ensure, error};
use crate::net::{Reactor, address_of_interface, address_towards, resolve};
use crate::protocol::Address;

const RESOLVE_PAUSE: Duration = Duration::from_millis(200);

/// Opens the node's listener, and returns the address to advertise.
pub fn listen(
    reactor: &mut Reactor,
    settings: &Settings,
    is_interrupted: &dyn Fn() -> bool,
) -> Result<Address> {
    let scheduler = || resolve_scheduler(settings, is_interrupted);
    if settings.role == Role::Scheduler {
        let everywhere = SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), settings.scheduler_port);
        let address = if settings.bind_everywhere { everywhere } else { scheduler()? };
        let port = reactor.listen(address).map_err(|cause| {
            error!("cannot listen at {address}: {cause}; change DMLC_PS_ROOT_PORT or DMLC_PS_ROOT_URI")
        })?;
        return Ok(Address { host: settings.scheduler_host.clone(), port });
    }
    reactor.follow(Address::of_scheduler(settings));
    let (ip, setting): (IpAddr, _) = match (&settings.host, &settings.interface) {
        (Some(host), _) => (resolve(host, 0).context(|| "DMLC_NODE_HOST")?.ip(), "DMLC_NODE_HOST"),
        (_, Some(name)) => (address_of_interface(name).context(|| "DMLC_INTERFACE")?, "DMLC_INTERFACE"),
        _ => (address_towards(scheduler()?)?, "DMLC_NODE_HOST"),
    };
    // As on stock, `PORT` is only the first choice.
    let preferred = settings.port.and_then(|port| reactor.listen(SocketAddr::new(ip, port)).ok());
    let port = preferred.map_or_else(|| reactor.listen(SocketAddr::new(ip, 0)), Ok);
    let port =
        port.map_err(|cause| error!("cannot listen at {ip}: {cause}; set {setting} to suit this host"))?;
    if settings.shares_memory
        && settings.role == Role::Server
        && let Err(cause) = reactor.listen_nearby(SocketAddr::new(ip, port))
    {
        log::info!("this node does without shared memory: {cause}");
    }
    Ok(Address { host: settings.host.clone().unwrap_or_else(|| ip.to_string()), port })
}

/// A cluster may publish the scheduler's name only after its nodes have started, so this keeps trying.
fn resolve_scheduler(settings: &Settings, is_interrupted: &dyn Fn() -> bool) -> Result<SocketAddr> {
    let began = Instant::now();
    let mut next_warning = Some(Duration::ZERO);
    loop {
        let cause =
            match resolve(&settings.scheduler_host, settings.scheduler_port).context(|| "DMLC_PS_ROOT_URI") {
                Ok(address) => return Ok(address),
                Err(cause) => cause,
            };
        let waited = began.elapsed();
        ensure!(
            settings.connect_timeout.is_none_or(|timeout| waited < timeout),
            "{cause}; that was so for all of KVSCOPE_CONNECT_TIMEOUT"
        );
        if next_warning.is_some_and(|due| waited >= due) {
            next_warning = settings.stall_warning.map(|period| waited + period);
            log::warn!("{cause}; trying again");
        }
        ensure!(!is_interrupted(), "a {} gave up: interrupted", settings.role);
        std::thread::sleep(RESOLVE_PAUSE);
    }
}
