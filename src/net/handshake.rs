//! Decides when a link may carry messages: at the peer's hello or, with a token, at its proof.
//!
//! Each end puts a fresh nonce in its hello. The dialler proves first, so that a stranger who dials
//! learns nothing that would let it guess the token at leisure. Under TLS a proof also covers the session, so
//! that someone on the path who has a certificate cannot pass it on.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::stream::ChannelBinding;
use crate::base::settings::Token;
use crate::base::{Error, Result, bail, ensure, error};
use crate::protocol::NodeId;
use crate::wire::{Encoder, Hello, Proof, SocketType};

pub struct Handshake {
    token: Option<Token>,
    pub side: SocketType,
    pub own: Hello,
    peer: Option<Hello>,
    binding: Option<ChannelBinding>,
    is_over: bool,
}

impl Handshake {
    pub fn new(
        token: Option<Token>,
        side: SocketType,
        identity: Option<NodeId>,
        extended: bool,
    ) -> Result<Self> {
        let mut nonce = token.as_ref().map(|_| [0; _]);
        nonce.iter_mut().try_for_each(|nonce| getrandom::fill(nonce)).map_err(Error::new)?;
        let lane = identity.filter(|id| id.lane() != 0).map(|id| [id.incarnation(), id.lane()]);
        let own = Hello { lane, ..Hello::new(identity.map(NodeId::number), extended, nonce) };
        Ok(Self { token, side, own, peer: None, binding: None, is_over: false })
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    pub fn needs_proof(&self) -> bool {
        self.token.is_some()
    }

    /// Takes the peer's hello, and returns it if that ends the handshake.
    pub fn hello(
        &mut self,
        hello: Hello,
        binding: Option<ChannelBinding>,
        encoder: &mut Encoder,
    ) -> Result<Option<Hello>> {
        self.peer = Some(hello);
        self.binding = binding;
        match (self.needs_proof(), hello.nonce.is_some()) {
            (false, false) => self.is_over = true,
            (false, true) => bail!("it asks for a token, and KVSCOPE_TOKEN is not set here"),
            (true, false) if hello.extended => bail!("KVSCOPE_TOKEN is set here but not there"),
            (true, false) => {
                bail!("KVSCOPE_TOKEN is set here, and a stock MXNet node cannot prove that it knows a token")
            }
            (true, true) if self.side == SocketType::Dealer => encoder.prove(self.proof()?),
            (true, true) => {}
        }
        Ok(self.peer.filter(|_| self.is_over))
    }

    /// Takes the peer's proof, and returns its hello.
    pub fn check(&mut self, proof: &Proof, encoder: &mut Encoder) -> Result<Hello> {
        let theirs = if self.side == SocketType::Dealer { SocketType::Router } else { SocketType::Dealer };
        let peer = self
            .peer
            .filter(|_| !self.is_over)
            .ok_or_else(|| error!("it sent a proof that was not asked for"))?;
        ensure!(self.mac(theirs)?.verify_slice(proof).is_ok(), "its KVSCOPE_TOKEN is not this job's");
        if self.side == SocketType::Router {
            encoder.prove(self.proof()?);
        }
        self.is_over = true;
        Ok(peer)
    }

    /// If the link ended over the token, an error that says so.
    pub fn refusal(&self, cause: &Error) -> Option<Error> {
        let peer = self.peer.filter(|_| !self.is_over)?;
        let has_proved = self.side == SocketType::Dealer && self.needs_proof() && peer.nonce.is_some();
        Some(if has_proved {
            error!("it does not accept the KVSCOPE_TOKEN that is set here ({cause})")
        } else {
            cause.clone()
        })
    }

    fn proof(&self) -> Result<Proof> {
        Ok(self.mac(self.side)?.finalize().into_bytes().into())
    }

    /// What the end of the given type must send. It holds for this link only.
    fn mac(&self, prover: SocketType) -> Result<Hmac<Sha256>> {
        let (Some(token), Some(peer)) = (&self.token, self.peer) else {
            bail!("it sent a proof that was not asked for")
        };
        let [dialler, listener] =
            if self.side == SocketType::Dealer { [self.own, peer] } else { [peer, self.own] };
        let mac = Hmac::<Sha256>::new_from_slice(token.bytes()).map_err(Error::new)?;
        Ok(mac
            .chain_update(if prover == SocketType::Dealer { b"kvscope dealer" } else { b"kvscope router" })
            .chain_update(dialler.nonce.unwrap_or_default())
            .chain_update(listener.nonce.unwrap_or_default())
            .chain_update(dialler.identity.unwrap_or(0).to_be_bytes())
            .chain_update(self.binding.as_slice().as_flattened()))
    }
}
