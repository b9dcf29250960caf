//! The age keys of a backup. No error repeats a key, since a private one may stand where a
//! public one should.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use age::armor::ArmoredReader;
use age::secrecy::{ExposeSecret, SecretString};
use age::{DecryptError, Decryptor, Encryptor, IdentityFile, pq, scrypt};
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;

use crate::files::{SETTINGS, read_text};
use crate::model::digest::sha256;

const PASSPHRASE: &str = "CAPI_MOVE_PASSPHRASE";
/// The age program's own, which takes 256 MiB. The library would go by the machine's speed of the moment.
const WORK_FACTOR: u8 = if cfg!(test) { 2 } else { 18 };
const MOST_WORK: u8 = 20;

type Recipient = Arc<dyn age::Recipient + Send + Sync>;
type Identity = Arc<dyn age::Identity + Send + Sync>;

#[derive(Args, Clone, Default)]
pub struct KeyFlags {
    /// Encrypt the archive to this age public key; may be repeated [default: $CAPI_MOVE_RECIPIENT]
    #[arg(long, value_name = "KEY", help_heading = "Encryption")]
    pub recipient: Vec<String>,
    /// Encrypt the archive to the age public keys in this file; may be repeated
    #[arg(long, value_name = "FILE", help_heading = "Encryption")]
    pub recipients_file: Vec<PathBuf>,
    /// Decrypt the archive with the age private keys in this file; may be repeated [default: $CAPI_MOVE_IDENTITY]
    #[arg(long, value_name = "FILE", help_heading = "Encryption")]
    pub identity: Vec<PathBuf>,
    /// Encrypt or decrypt the archive with the passphrase in this file [default: $CAPI_MOVE_PASSPHRASE]
    #[arg(long, value_name = "FILE", help_heading = "Encryption")]
    pub passphrase_file: Option<PathBuf>,
}

/// The default is no keys at all. Holds secrets, so it has no `Debug`.
#[derive(Clone, Default)]
pub struct Keys {
    /// By their text.
    recipients: BTreeMap<String, Recipient>,
    identities: Vec<Identity>,
    passphrase: Option<SecretString>,
    inner: Arc<Mutex<Option<InnerKey>>>,
}

/// The key of a series, kept so that the passphrase is worked through once and not for each unit.
struct InnerKey {
    sealed: Vec<u8>,
    identity: pq::Identity,
}

impl Keys {
    pub fn load(flags: &KeyFlags) -> Result<Self> {
        match env::var(PASSPHRASE) {
            Err(VarError::NotUnicode(_)) => bail!("{PASSPHRASE} is not valid Unicode"),
            passphrase => Self::load_with(flags, passphrase.ok()),
        }
    }

    pub(super) fn load_with(flags: &KeyFlags, from_environment: Option<String>) -> Result<Self> {
        let mut keys = Self::default();
        for (text, number) in flags.recipient.iter().zip(1..) {
            keys.add_recipient(text.trim())
                .with_context(|| format!("cannot use --recipient number {number}"))?;
        }
        for path in &flags.recipients_file {
            read_keys(path, |line| keys.add_recipient(line))
                .with_context(|| cannot_use("recipients", path))?;
        }
        for path in &flags.identity {
            read_keys(path, |line| keys.add_identity(line)).with_context(|| cannot_use("identity", path))?;
        }
        let passphrase = match &flags.passphrase_file {
            Some(path) => Some(read_text(path, SETTINGS).with_context(|| cannot_use("passphrase", path))?),
            None => from_environment,
        };
        if let Some(passphrase) = passphrase {
            // One file gives the same passphrase whether it is named or mounted into the environment.
            let passphrase = passphrase.trim_end_matches(['\r', '\n']);
            ensure!(!passphrase.is_empty(), "the passphrase from --passphrase-file or {PASSPHRASE} is empty");
            keys.passphrase = Some(passphrase.into());
        }
        Ok(keys)
    }

    pub fn is_empty(&self) -> bool {
        self.recipients.is_empty() && !self.can_decrypt()
    }

    /// For a command that reads one backup and writes another.
    pub fn without_identities(&self) -> Self {
        Self { identities: Vec::new(), ..self.clone() }
    }

    pub fn can_decrypt(&self) -> bool {
        self.has_passphrase() || !self.identities.is_empty()
    }

    pub fn has_passphrase(&self) -> bool {
        self.passphrase.is_some()
    }

    /// Tells one choice of encryption from another, and gives no secret away.
    pub fn fingerprint(&self) -> Option<String> {
        let recipients: String = self.recipients.keys().flat_map(|text| [text, "\n"]).collect();
        match self.passphrase {
            Some(_) => Some("passphrase".into()),
            None => (!recipients.is_empty()).then(|| sha256(&recipients)),
        }
    }

    pub fn ensure_fit_to_write(&self) -> Result<()> {
        match (self.recipients.is_empty(), self.has_passphrase()) {
            (false, true) => bail!("age takes recipients or a passphrase, not both; is {PASSPHRASE} set?"),
            (true, false) if !self.is_empty() => {
                bail!("--identity only decrypts: give --recipient to encrypt")
            }
            (true, _) => Ok(()),
            (false, false) => self.encryptor().map(drop),
        }
    }

    /// With no keys it returns `bytes` as they are.
    pub(super) fn encrypt(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        if self.is_empty() {
            return Ok(bytes);
        }
        let mut writer = self.encryptor()?.wrap_output(Vec::new())?;
        writer.write_all(&bytes)?;
        Ok(writer.finish()?)
    }

    pub(super) fn decrypt<R: Read>(&self, input: R) -> Result<impl Read + use<R>> {
        let decryptor = Decryptor::new_buffered(ArmoredReader::new(input)).map_err(explain)?;
        let opened = if decryptor.is_scrypt() {
            let passphrase = self.passphrase.clone().with_context(|| {
                format!("it is encrypted with a passphrase: give --passphrase-file or {PASSPHRASE}")
            })?;
            let mut identity = scrypt::Identity::new(passphrase);
            identity.set_max_work_factor(MOST_WORK);
            decryptor.decrypt([&identity as _].into_iter())
        } else {
            ensure!(!self.identities.is_empty(), "it is encrypted to a public key: give --identity");
            decryptor.decrypt(self.identities.iter().map(|identity| &**identity as _))
        };
        opened.map_err(explain)
    }

    /// A new private key, encrypted with these keys.
    pub(super) fn new_inner(&self) -> Result<Vec<u8>> {
        self.encrypt(format!("{}\n", pq::Identity::generate().to_string().expose_secret()).into_bytes())
    }

    /// The inner keys and their sealed form: the `earlier` ones, if these keys open them.
    pub fn inner_or_new(&self, earlier: Option<Vec<u8>>) -> Result<(Self, Vec<u8>)> {
        if let Some(found) = earlier.and_then(|sealed| Some((self.open_inner(sealed.clone()).ok()?, sealed)))
        {
            return Ok(found);
        }
        let sealed = self.new_inner()?;
        Ok((self.open_inner(sealed.clone())?, sealed))
    }

    /// The keys that [`Self::new_inner`] has sealed.
    pub fn open_inner(&self, sealed: Vec<u8>) -> Result<Self> {
        let mut known = self.inner.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = match known.as_ref().filter(|known| known.sealed == sealed) {
            Some(known) => known.identity.clone(),
            None => {
                let mut text = String::new();
                self.decrypt(&sealed[..])?.read_to_string(&mut text).context("it is damaged")?;
                text.trim().parse::<pq::Identity>().map_err(|_| anyhow!("it holds no key"))?
            }
        };
        *known = Some(InnerKey { sealed, identity: identity.clone() });
        let recipient = identity.to_public();
        Ok(Self {
            recipients: [(recipient.to_string(), Arc::new(recipient) as _)].into(),
            identities: vec![Arc::new(identity)],
            ..Self::default()
        })
    }

    fn encryptor(&self) -> Result<Encryptor> {
        let Some(passphrase) = &self.passphrase else {
            return Encryptor::with_recipients(self.recipients.values().map(|key| &**key as _))
                .map_err(|_| anyhow!("age cannot encrypt to these recipients; are only some post-quantum?"));
        };
        let mut recipient = scrypt::Recipient::new(passphrase.clone());
        recipient.set_work_factor(WORK_FACTOR);
        Ok(Encryptor::with_recipients([&recipient as _].into_iter())?)
    }

    #[expect(deprecated, reason = "age-keygen still makes X25519 keys unless told otherwise")]
    fn add_recipient(&mut self, text: &str) -> Result<()> {
        ensure!(
            !text.starts_with("AGE-SECRET-KEY-"),
            "it is a private key: `age-keygen -y` gives the public one"
        );
        let recipient = (text.parse::<age::x25519::Recipient>().map(|key| Arc::new(key) as Recipient))
            .or_else(|_| text.parse::<pq::Recipient>().map(|key| Arc::new(key) as Recipient))
            .map_err(|_| anyhow!("it is not an age public key (age1...); SSH and plugin keys do not work"))?;
        self.recipients.insert(text.to_ascii_lowercase(), recipient);
        Ok(())
    }

    fn add_identity(&mut self, text: &str) -> Result<()> {
        let identities =
            IdentityFile::from_buffer(text.as_bytes()).ok().and_then(|f| f.into_identities().ok());
        let identities = identities.context("it is not an age private key (AGE-SECRET-KEY-...)")?;
        self.identities.extend(identities.into_iter().map(Identity::from));
        Ok(())
    }
}

fn explain(error: DecryptError) -> anyhow::Error {
    match error {
        DecryptError::NoMatchingKeys => {
            anyhow!("wrong key: it was encrypted for another key than those in --identity")
        }
        DecryptError::DecryptionFailed | DecryptError::KeyDecryptionFailed => {
            anyhow!("wrong key or passphrase")
        }
        DecryptError::ExcessiveWork { required, .. } => {
            anyhow!("its passphrase has the work factor {required}, over the limit of {MOST_WORK}")
        }
        DecryptError::Io(error) if error.raw_os_error().is_some() => error.into(),
        _ => anyhow!("its age header is damaged or was cut short"),
    }
}

fn cannot_use(what: &str, path: &Path) -> String {
    let path = path.to_string_lossy();
    if path.contains("AGE-SECRET-KEY-") {
        return format!("cannot use a private key as the name of the {what} file");
    }
    format!("cannot use the {what} file {path}")
}

/// An empty file is refused, or a backup would be written in the clear.
fn read_keys(path: &Path, mut add: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let text = read_text(path, SETTINGS)?;
    let lines = text.lines().map(str::trim).zip(1..);
    let mut lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).peekable();
    ensure!(lines.peek().is_some(), "it holds no key");
    lines.try_for_each(|(line, number)| add(line).with_context(|| format!("line {number}")))
}
