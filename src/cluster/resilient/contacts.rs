//! The nodes that have links to the scheduler, and the latest that each has said.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::{Error, error};
use crate::protocol::recovery::{Join, MemberStatus, Recovery};
use crate::protocol::view::View;
use crate::protocol::{Action, Control, Failure, LinkId, Message, NodeId, Outbox};

pub struct Contact {
    pub join: Join,
    pub status: MemberStatus,
    /// None while it waits for a place.
    pub id: Option<NodeId>,
    /// That of the last view that it was sent.
    sent_epoch: u64,
}

#[derive(Default)]
pub struct Contacts {
    by_link: BTreeMap<LinkId, Contact>,
    links: BTreeMap<NodeId, LinkId>,
}

impl Contacts {
    pub fn add(&mut self, link: LinkId, join: Join, out: &mut Outbox) {
        let past = join.past;
        let status = MemberStatus { epoch: past.map_or(0, |past| past.epoch), ..MemberStatus::default() };
        self.by_link.insert(link, Contact { join, status, id: None, sent_epoch: 0 });
        past.into_iter().for_each(|past| self.admit(link, past.id, out));
    }

    /// Gives the node on a link its id. An earlier link of that node means nothing from now on.
    pub fn admit(&mut self, link: LinkId, id: NodeId, out: &mut Outbox) {
        if let Some(earlier) = self.links.insert(id, link).filter(|&earlier| earlier != link) {
            self.by_link.remove(&earlier);
        }
        self.by_link.entry(link).and_modify(|contact| contact.id = Some(id));
        out.push(Action::Admit(link, id));
    }

    pub fn on_link(&mut self, link: LinkId) -> Option<&mut Contact> {
        self.by_link.get_mut(&link)
    }

    pub fn status(&self, id: NodeId) -> Option<&MemberStatus> {
        self.links.get(&id).map(|link| &self.by_link[link].status)
    }

    pub fn status_mut(&mut self, id: NodeId) -> Option<&mut MemberStatus> {
        self.by_link.get_mut(self.links.get(&id)?).map(|contact| &mut contact.status)
    }

    /// Those with ids.
    pub fn members(&self) -> impl Iterator<Item = (NodeId, &Contact)> {
        self.links.iter().map(|(&id, link)| (id, &self.by_link[link]))
    }

    /// Those that wait for a place, in the order of their coming.
    pub fn applicants(&self) -> impl Iterator<Item = (LinkId, &Join)> {
        let waiting = self.by_link.iter().filter(|(_, contact)| contact.id.is_none());
        waiting.map(|(&link, contact)| (link, &contact.join))
    }

    pub fn remove(&mut self, link: LinkId) -> Option<Contact> {
        let contact = self.by_link.remove(&link)?;
        contact.id.into_iter().for_each(|id| _ = self.links.remove(&id));
        Some(contact)
    }

    pub fn turn_away(&mut self, link: LinkId, cause: &Error, out: &mut Outbox) {
        log::warn!("turned a node away: {cause}");
        self.remove(link);
        let failure = Failure::new(error!("the scheduler turned this node away: {cause}"), None);
        out.push(Action::Answer(link, Control::Abort(failure).into()));
    }

    /// Sends a member its last message, if it can still hear.
    pub fn dismiss(&mut self, id: NodeId, control: Control, out: &mut Outbox) {
        if let Some(&link) = self.links.get(&id) {
            self.remove(link);
            out.push(Action::Answer(link, control.into()));
        }
    }

    /// Sends the view to the members that have not been sent it.
    pub fn send_view(&mut self, view: &Arc<View>, out: &mut Outbox) {
        for (&link, contact) in self.by_link.iter_mut().filter(|(_, contact)| contact.id.is_some()) {
            if std::mem::replace(&mut contact.sent_epoch, view.epoch) != view.epoch {
                out.push(Action::Answer(link, Recovery::View(view.clone()).into()));
            }
        }
    }

    pub fn tell_everyone(&self, control: &Control, out: &mut Outbox) {
        self.by_link.keys().for_each(|&link| out.push(Action::Answer(link, Message::from(control.clone()))));
    }
}
