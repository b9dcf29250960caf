//! What a failed request means, and what of it is safe to show.

use std::error::Error as _;

use serde_json::Value;

use super::Request;
use crate::model::Side;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} on the {side}: {fault}")]
pub struct Error {
    pub side: Side,
    pub action: String,
    pub fault: Fault,
    /// Some attempt got no clear answer, so the request may have taken effect all the same.
    pub may_have_landed: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    /// The API server itself said that this very object does not exist.
    #[error("it does not exist")]
    Gone,
    #[error("it already exists")]
    AlreadyExists,
    #[error("someone else changed it")]
    Conflict,
    #[error("the listing expired")]
    Expired,
    #[error("the credentials were not accepted (401)")]
    Unauthorized,
    /// RBAC said no.
    #[error("{0}")]
    Forbidden(String),
    /// Validation or admission said no, and would again.
    #[error("{0}")]
    Rejected(String),
    /// A 404 that says nothing about the object: a proxy's, or an unserved version's.
    #[error("that path is not served (404)")]
    NotServed,
    #[error("{0}")]
    Unavailable(String),
    /// The request may or may not have taken effect.
    #[error("{0}")]
    Network(String),
    #[error("{0}")]
    Unusable(String),
    #[error("this run has lost its lock to another")]
    LockLost,
}

/// Whether the server turned a request down, so that it certainly had no effect.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(Error { fault: Fault::Rejected(_) | Fault::Forbidden(_), may_have_landed: false, .. })
    )
}

impl Error {
    pub fn new(side: Side, action: String, fault: Fault) -> Self {
        Self { side, action, may_have_landed: fault.leaves_doubt(), fault }
    }
}

impl Fault {
    /// A gateway's 504, like a cut connection, can follow a write that the API server has stored.
    pub(super) fn leaves_doubt(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Network(_))
    }

    pub fn is_transient(&self) -> bool {
        matches!(self, Self::NotServed | Self::Unavailable(_) | Self::Network(_))
    }

    /// Whether a watch that has ended like this may work when it is tried again.
    pub fn may_pass(&self) -> bool {
        self.is_transient() || matches!(self, Self::Expired | Self::Unauthorized)
    }

    /// One stored object that cannot be converted or decoded fails every listing that would have it.
    pub fn is_of_one_object(&self) -> bool {
        let signs = ["conversion webhook", "StorageError", "storage is (re)initializing"];
        matches!(self, Self::Unavailable(said) if signs.iter().any(|sign| said.contains(sign)))
    }

    pub(super) fn of_reply(request: &Request, code: u16, body: &[u8]) -> Self {
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        // Any other body is a gateway's, and may echo the request's headers.
        let status = if status["kind"] == "Status" { status } else { Value::Null };
        let said = status["message"].as_str().unwrap_or_default();
        let forbidden = code == 403 && said.contains("is forbidden: User ");
        let message = match said {
            "" => format!("HTTP {code}"),
            _ if request.confidential && !forbidden && !is_about_namespace(said) => {
                without_values(code, said, &status)
            }
            _ => said.to_owned(),
        };
        let about = status["details"]["name"].as_str();
        match (code, status["reason"].as_str().unwrap_or_default()) {
            _ if said.contains("denied the request") && code != 429 => Self::Rejected(message),
            (404, "NotFound") if status["details"]["kind"] == "namespaces" && request.method == "POST" => {
                Self::Rejected(message)
            }
            (404, "NotFound")
                if about.is_some() && about == request.name.as_deref() && said.ends_with("\" not found") =>
            {
                Self::Gone
            }
            (404, _) => Self::NotServed,
            (409, "AlreadyExists") => Self::AlreadyExists,
            (409, _) => Self::Conflict,
            (410, _) => Self::Expired,
            (401, _) => Self::Unauthorized,
            _ if forbidden => Self::Forbidden(message),
            // An API server that has just started, and has yet to read its webhooks and policies.
            (403, _) if said.ends_with("not yet ready to handle request") => Self::Unavailable(message),
            (408 | 429 | 500 | 502.., _) => Self::Unavailable(message),
            _ => Self::Rejected(message),
        }
    }

    pub(super) fn of_transport(error: &kube::Error) -> Self {
        if matches!(error, kube::Error::Auth(_)) {
            return Self::Unusable("the auth-provider gave no token".into());
        }
        let mut causes: Vec<_> = std::iter::successors(error.source(), |&cause| cause.source())
            .map(ToString::to_string)
            .filter(|cause| !cause.starts_with("client error"))
            .collect();
        causes.dedup();
        let message = if causes.is_empty() { error.to_string() } else { causes.join(": ") };
        if message.contains("certificate") || message.contains("Certificate") {
            Self::Unusable(message)
        } else {
            Self::Network(message)
        }
    }
}

/// The API server's own refusals for a quota, or for the state of the namespace. They hold only names and counts.
fn is_about_namespace(said: &str) -> bool {
    const OPENINGS: [&str; 5] = [
        "exceeded quota: ",
        "failed quota: ",
        "status unknown for quota: ",
        "insufficient quota to match these scopes: ",
        "unable to create new content in namespace ",
    ];
    let words =
        |text: &str| text.strip_prefix("secrets \"")?.split_once('"').map(|(_, rest)| rest.to_owned());
    let is_known = |rest: String| {
        rest.strip_prefix(" is forbidden: ")
            .is_some_and(|why| OPENINGS.iter().any(|opening| why.starts_with(opening)))
    };
    words(said).is_some_and(is_known)
        || said
            .strip_prefix("namespaces \"")
            .and_then(|rest| rest.split_once('"'))
            .is_some_and(|(_, rest)| rest == " not found")
}

/// Keeps only who objected and to which fields: the rest may quote a Secret.
fn without_values(code: u16, said: &str, status: &Value) -> String {
    let objector = ["webhook \"", "ValidatingAdmissionPolicy '"].into_iter().find_map(|opening| {
        let name = said.split_once(opening)?.1.split(['"', '\'']).next()?;
        Some(format!(" from {name}"))
    });
    let fields: Vec<_> = (status["details"]["causes"].as_array().into_iter().flatten())
        .filter_map(|cause| cause["field"].as_str())
        .filter(|&field| field != "patch")
        .collect();
    let fields = if fields.is_empty() { String::new() } else { format!(" about {}", fields.join(", ")) };
    format!(
        "HTTP {code}{}{fields} (the message is withheld, as it may quote the Secret)",
        objector.unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use http::Method;
    use serde_json::json;

    use super::*;
    use crate::model::Kind;

    fn fault(code: u16, mut status: Value) -> Fault {
        let kind = Kind::secret();
        status["kind"] = "Status".into();
        let request = Request::object(Method::DELETE, &kind, &kind.key("fleet", "a"));
        Fault::of_reply(&request, code, status.to_string().as_bytes())
    }

    #[test]
    fn only_the_api_servers_own_404_about_the_object_means_gone() {
        let missing = |message: &str, name: &str| {
            fault(404, json!({"reason": "NotFound", "message": message, "details": {"name": name}}))
        };
        assert_eq!(missing("secrets \"a\" not found", "a"), Fault::Gone);
        assert_eq!(missing("namespaces \"b\" not found", "b"), Fault::NotServed);
        assert_eq!(missing("the server could not find the requested resource", "a"), Fault::NotServed);
        let request = Request::new(Method::GET, "/x", "read x");
        for body in ["404 page not found", r#"{"reason":"NotFound","code":404}"#, "[]", ""] {
            assert_eq!(Fault::of_reply(&request, 404, body.as_bytes()), Fault::NotServed);
        }
    }

    #[test]
    fn a_denial_is_final_whatever_its_code_and_an_absent_webhook_is_not() {
        let said = |code, message: &str| fault(code, json!({ "message": message }));
        assert!(!said(500, "admission webhook \"w\" denied the request: no").is_transient());
        assert!(said(500, "failed calling webhook \"w\": connection refused").is_transient());
        assert!(said(403, "secrets \"a\" is forbidden: not yet ready to handle request").is_transient());
        assert!(said(429, "slow down").is_transient());
        assert!(!said(422, "invalid").is_transient());
    }

    #[test]
    fn a_quota_is_named_but_a_policy_cannot_pass_for_one() {
        let shown = |why: &str| {
            fault(403, json!({ "message": format!("secrets \"a\" is forbidden: {why}") })).to_string()
        };
        assert!(shown("exceeded quota: few, requested: secrets=1").contains("quota: few"));
        assert!(
            !shown("ValidatingAdmissionPolicy 'p' denied request: exceeded quota: hunter2")
                .contains("hunter2")
        );
    }

    #[test]
    fn a_message_about_a_secret_keeps_the_objector_and_the_field_only() {
        let message = "admission webhook \"guard.test\" denied the request: bad value hunter2";
        let causes = json!([{"field": "data[key]", "message": "hunter2"}]);
        let shown = fault(400, json!({"message": message, "details": {"causes": causes}})).to_string();
        assert!(shown.contains("guard.test") && shown.contains("data[key]"), "{shown}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}
