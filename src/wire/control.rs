//! Control messages as headers.

use std::time::Duration;

use super::header::{self, ControlKind, EMPTY, Extension, Header, KeyEntry, NodeEntry, Purpose};
use crate::base::json::{json, read_json};
use crate::base::settings::{MAX_GROUP_SIZE, Role};
use crate::base::{Context, Error, Result, bail, error};
use crate::protocol::{
    Address, Answer, Applicant, BarrierKind, Control, Expectation, Failure, Features, Group, Home, Inquiry,
    KeyInfo, NodeId,
};
use crate::tensor::{DType, Layout, Shape, StorageType};
use crate::trace::binary::CaptureFormat;

/// In the order of ps-lite's numbers.
const ROLES: [Role; 3] = [Role::Server, Role::Worker, Role::Scheduler];

fn entry(role: Role, id: Option<NodeId>, Address { host, port }: Address) -> NodeEntry {
    let role = ROLES.iter().position(|&other| other == role).unwrap_or(0) as i32;
    NodeEntry { role, id: Some(id.map_or(EMPTY, |id| id.number() as i32)), host, port: port.into() }
}

fn listing(kind: ControlKind, nodes: impl IntoIterator<Item = (NodeId, Address)>) -> Header {
    let nodes = nodes.into_iter().map(|(id, address)| entry(id.role(), Some(id), address)).collect();
    Header::control(kind, header::Control { nodes, ..header::Control::default() })
}

fn offering(Features { uneven_shards, host_sums, batches, pieces, tables, averages }: Features) -> Extension {
    Extension { uneven_shards, host_sums, batches, pieces, tables, averages, ..Extension::default() }
}

fn features_of(
    &Extension { uneven_shards, host_sums, batches, pieces, tables, averages, .. }: &Extension,
) -> Features {
    Features { uneven_shards, host_sums, batches, pieces, tables, averages }
}

pub fn write(control: Control) -> Header {
    let none = Extension::default();
    let barrier = |store: u32, group| Header {
        app: Some(0),
        customer: store as i32,
        ..Header::control(
            ControlKind::Barrier,
            header::Control { barrier_group: group, ..Default::default() },
        )
    };
    let in_store = |store: u32, header| Header { customer: store as i32, ..header };
    let ping = |request, times| Header {
        request,
        ..Header::extended(Purpose::Ping, Extension { times, ..none.clone() })
    };
    match control {
        Control::Register(Ok(Applicant { role, address, expectation })) => {
            let control = header::Control { nodes: vec![entry(role, None, address)], ..Default::default() };
            let extension = expectation.map(|Expectation { workers, servers, rank, timeout, features }| {
                let timeout_ms = timeout.map(|timeout| timeout.as_millis() as u64);
                Box::new(Extension { workers, servers, rank, timeout_ms, ..offering(features) })
            });
            Header { extension, ..Header::control(ControlKind::AddNode, control) }
        }
        Control::Table { nodes, native, features, job } => {
            listing(ControlKind::AddNode, nodes).with(Extension { native, job, ..offering(features) })
        }
        Control::Barrier { store, group, kind } => Header { request: true, ..barrier(store, group.0) }
            .with(Extension { barrier_kind: kind.map_or(0, |kind| kind as u32), ..none }),
        Control::Release { store, outcome } => {
            barrier(store, 0).with(Extension { error: outcome.err().map(|error| error.to_string()), ..none })
        }
        Control::StockHeartbeat(node) => listing(ControlKind::Heartbeat, node),
        Control::Ack(signature) => {
            Header::control(ControlKind::Ack, header::Control { signature, ..Default::default() })
        }
        Control::Abort(Failure { error, lost }) => Header::extended(
            Purpose::Abort,
            Extension { error: Some(error.to_string()), lost: lost.map(NodeId::number), ..none },
        ),
        Control::Open(store) => in_store(store, Header::extended(Purpose::Open, none)),
        Control::Leave(store) => in_store(store, Header::extended(Purpose::Leave, none)),
        Control::End => Header::extended(Purpose::End, none),
        Control::Publish { store, keys, closed } => {
            let keys = keys.into_iter().map(KeyEntry::from).collect();
            in_store(store, Header::extended(Purpose::Publish, Extension { keys, error: closed, ..none }))
        }
        Control::Stuck { question, waiting_for } => {
            Header::extended(Purpose::Stuck, Extension { offset: question, error: waiting_for, ..none })
        }
        Control::Heartbeat => ping(false, Vec::new()),
        Control::Ping { sent } => ping(true, vec![sent]),
        Control::Pong { sent, answered } => ping(false, vec![sent, answered]),
        Control::Inquiry(Ok(inquiry)) => {
            let (head, offset) = match inquiry {
                Inquiry::Status => (0, 0),
                Inquiry::StartCapture(CaptureFormat::Json) => (1, 0),
                Inquiry::StopCapture => (2, 0),
                Inquiry::Attach => (3, 0),
                Inquiry::Read(offset) => (4, offset),
                Inquiry::StartCapture(CaptureFormat::Binary) => (5, 0),
                Inquiry::Drain(rank) => (6, rank.into()),
                Inquiry::Summary => (7, 0),
            };
            Header { head, request: true, ..Header::extended(Purpose::Inquiry, Extension { offset, ..none }) }
        }
        Control::Answer(Ok(Answer { body, ending })) => {
            Header { body, ..Header::extended(Purpose::Inquiry, Extension { ending, ..none }) }
        }
        Control::Answer(Err(error)) => {
            Header::extended(Purpose::Inquiry, Extension { error: Some(error.to_string()), ..none })
        }
        Control::Recovery(recovery) => {
            Header { body: json(&recovery), ..Header::extended(Purpose::Recovery, none) }
        }
        Control::Register(Err(_)) | Control::Inquiry(Err(_)) | Control::Unknown => {
            Header::control(ControlKind::Empty, header::Control::default())
        }
    }
}

pub fn read(header: Header) -> Result<Control> {
    let purpose = header.purpose();
    let Header { head, body, control, request, customer, extension, .. } = header;
    let store = customer as u32;
    let is_extended = extension.is_some();
    let extension = *extension.unwrap_or_default();
    let outcome = extension.error.as_ref().map_or(Ok(()), |error| Err(Error::new(error)));
    Ok(match (purpose, control) {
        (Purpose::Abort, _) => Control::Abort(Failure::new(
            outcome.err().unwrap_or_else(|| error!("the job was aborted")),
            extension.lost.and_then(NodeId::from_number),
        )),
        (Purpose::Open, _) => Control::Open(store),
        (Purpose::Leave, _) => Control::Leave(store),
        (Purpose::Recovery, _) => {
            Control::Recovery(read_json(&body).context(|| "malformed recovery message")?)
        }
        (Purpose::End, _) => Control::End,
        (Purpose::Publish, _) => {
            let keys = extension.keys.into_iter().map(KeyInfo::try_from).collect::<Result<_>>()?;
            Control::Publish { store, keys, closed: extension.error }
        }
        (Purpose::Stuck, _) => Control::Stuck { question: extension.offset, waiting_for: extension.error },
        (Purpose::Ping, _) => match (request, &extension.times[..]) {
            (true, &[sent]) => Control::Ping { sent },
            (false, &[sent, answered]) => Control::Pong { sent, answered },
            _ => Control::Heartbeat,
        },
        (Purpose::Inquiry, _) if request => Control::Inquiry(inquiry(head, extension.offset)),
        (Purpose::Inquiry, _) => Control::Answer(outcome.map(|()| Answer { body, ending: extension.ending })),
        (_, None) => Control::Unknown,
        (_, Some(control)) => match control.kind() {
            // A table has at least a worker, a server and the scheduler.
            ControlKind::AddNode if control.nodes.len() < 3 => {
                Control::Register(applicant(&control.nodes, is_extended.then_some(&extension)))
            }
            ControlKind::AddNode => {
                let nodes = control.nodes.iter().filter_map(located).collect();
                Control::Table {
                    nodes,
                    native: extension.native,
                    features: features_of(&extension),
                    job: extension.job,
                }
            }
            ControlKind::Barrier if request => {
                use BarrierKind::*;
                let kind = [Init, Barrier, Exit, CreateSync, CreateAsync]
                    .into_iter()
                    .find(|&kind| kind as u32 == extension.barrier_kind);
                Control::Barrier { store, group: Group(control.barrier_group), kind }
            }
            ControlKind::Barrier => Control::Release { store, outcome },
            ControlKind::Heartbeat => Control::StockHeartbeat(control.nodes.first().and_then(located)),
            ControlKind::Ack => Control::Ack(control.signature),
            ControlKind::Empty | ControlKind::Terminate => Control::Unknown,
        },
    })
}

fn address_of(entry: &NodeEntry) -> Option<Address> {
    Some(Address { host: entry.host.clone(), port: entry.port.try_into().ok()? })
}

fn located(entry: &NodeEntry) -> Option<(NodeId, Address)> {
    Some((NodeId::from_number(entry.id?)?, address_of(entry)?))
}

fn applicant(nodes: &[NodeEntry], extension: Option<&Extension>) -> Result<Applicant> {
    let [entry] = nodes else { bail!("a registration must hold exactly one node") };
    let address = address_of(entry).ok_or_else(|| error!("{} is not a port", entry.port))?;
    let role = ROLES[..2]
        .get(entry.role as usize)
        .ok_or_else(|| error!("a node of role {} cannot register", entry.role))?;
    let expectation =
        extension.map(|extension @ &Extension { workers, servers, rank, timeout_ms, .. }| Expectation {
            features: features_of(extension),
            workers,
            servers,
            rank,
            timeout: timeout_ms.map(Duration::from_millis),
        });
    Ok(Applicant { role: *role, address, expectation })
}

fn inquiry(head: i32, offset: u64) -> Result<Inquiry> {
    Ok(match head {
        0 => Inquiry::Status,
        1 => Inquiry::StartCapture(CaptureFormat::Json),
        2 => Inquiry::StopCapture,
        3 => Inquiry::Attach,
        4 => Inquiry::Read(offset),
        5 => Inquiry::StartCapture(CaptureFormat::Binary),
        6 => Inquiry::Drain(offset.min(MAX_GROUP_SIZE.into()) as u32),
        7 => Inquiry::Summary,
        other => bail!("this node does not know inquiry {other}; it may be older than the tool that asks"),
    })
}

impl From<KeyInfo> for KeyEntry {
    fn from(KeyInfo { number, name, layout, home, is_compressed, is_host_summed }: KeyInfo) -> Self {
        Self {
            number,
            name,
            shape: layout.shape.extents().iter().map(|&extent| extent as u64).collect(),
            dtype: layout.dtype.code(),
            row_sparse: layout.is_sparse(),
            server: if let Home::Whole(server) = home { Some(server) } else { None },
            compressed: is_compressed,
            ends: if let Home::Cut(ends) = home {
                ends.iter().map(|&end| end as u64).collect()
            } else {
                Vec::new()
            },
            host_summed: is_host_summed,
        }
    }
}

impl TryFrom<KeyEntry> for KeyInfo {
    type Error = Error;

    fn try_from(
        KeyEntry { number, name, shape, dtype, row_sparse, server, compressed, ends, host_summed }: KeyEntry,
    ) -> Result<Self> {
        let storage = if row_sparse { StorageType::RowSparse } else { StorageType::Dense };
        let layout = Layout { shape: Shape::new(&shape)?, dtype: DType::from_code(dtype)?, storage };
        Ok(Self {
            number,
            name,
            layout,
            home: match server {
                Some(server) => Home::Whole(server),
                None if ends.is_empty() => Home::Split,
                None => Home::Cut(ends.into_iter().map(|end| end as usize).collect::<Vec<_>>().into()),
            },
            is_host_summed: host_summed,
            is_compressed: compressed,
        })
    }
}
