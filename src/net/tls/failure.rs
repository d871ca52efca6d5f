//! Says why a `session` has failed, in terms of the settings that the user can change.

use rustls::{AlertDescription as Alert, Error};

use crate::wire::Opening;

/// Where a session's certificates come from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Credentials {
    Token,
    Files,
    /// The launcher has made one for a single run.
    Launcher,
}

impl Credentials {
    fn refusing(self) -> &'static str {
        match self {
            Self::Token => "its KVSCOPE_TOKEN differs from the one set here, or it uses KVSCOPE_TLS_CERT",
            Self::Files => "its certificate is not valid under KVSCOPE_TLS_CA",
            Self::Launcher => "its certificate is not the launcher's",
        }
    }

    fn refused(self) -> &'static str {
        match self {
            Self::Token => "it does not accept the KVSCOPE_TOKEN that is set here",
            Self::Files => "it does not accept the certificate in KVSCOPE_TLS_CERT",
            Self::Launcher => "it does not accept the launcher's certificate",
        }
    }
}

/// `opening` is what the peer's first bytes were. A session `is_open` once its handshake is over.
pub(super) fn explain(error: &Error, credentials: Credentials, opening: Opening, is_open: bool) -> String {
    let summary = match (opening, error) {
        (Opening::Kvscope, _) => return "KVSCOPE_TLS is set here but not there".to_owned(),
        (Opening::Stock, _) => {
            return "KVSCOPE_TLS is set here, and a stock MXNet node cannot use TLS".to_owned();
        }
        (Opening::Unknown, _) => return "KVSCOPE_TLS is set here, and it does not speak TLS".to_owned(),
        (_, Error::InvalidCertificate(_) | Error::NoCertificatesPresented) => credentials.refusing(),
        (_, Error::AlertReceived(alert)) => match alert {
            Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate
            | Alert::DecryptError => credentials.refused(),
            Alert::BadRecordMac | Alert::DecodeError | Alert::RecordOverflow => {
                "a TLS record to it was altered on the way"
            }
            _ => "it has ended the TLS session",
        },
        (_, Error::DecryptError) => "a TLS record from it was altered on the way",
        (_, Error::InvalidMessage(_) | Error::PeerSentOversizedRecord) if is_open => {
            "a TLS record from it was altered on the way"
        }
        (_, Error::PeerIncompatible(_)) => "it does not offer TLS 1.3 with a cipher that kvscope has",
        _ => "TLS has failed",
    };
    format!("{summary} ({error})")
}
