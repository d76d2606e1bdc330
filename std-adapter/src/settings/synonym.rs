//! Other systems' names for our settings, which a face honours for its users.

use std::ffi::OsString;

use super::{Key, Settings, TABLE};
use crate::{Error, ErrorKind};

/// A variable that stands for a setting.
#[derive(Clone, Copy, Debug)]
pub struct Synonym {
    /// Its name.
    pub variable: &'static str,
    /// The setting.
    pub key: Key,
    /// If it is deprecated, the variable to use instead.
    pub successor: Option<&'static str>,
    /// Spells a value as the setting does, or says what is accepted.
    pub translate: fn(&str) -> Result<String, &'static str>,
}

impl Settings {
    /// As [`Self::from_env`], with synonyms. A setting's own variable wins, and then the synonym that is listed
    /// first. Also returns a notice for each deprecated one that is set, for the caller to print once.
    ///
    /// # Errors
    /// As for [`Self::from_env`], under the name that was used.
    pub fn from_env_with(synonyms: &[Synonym]) -> Result<(Self, Vec<String>), Error> {
        let mut settings = Self::from_env()?;
        let notices = settings.take_synonyms(synonyms, |name| std::env::var_os(name))?;
        Ok((settings, notices))
    }

    pub(super) fn take_synonyms(
        &mut self,
        synonyms: &[Synonym],
        read: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Vec<String>, Error> {
        let read = |name: &str| {
            Some(read(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
        };
        let mut notices = Vec::new();
        for (index, &Synonym { variable, key, successor, translate }) in synonyms.iter().enumerate() {
            let (Some(text), setting) = (read(variable), &TABLE[key as usize]) else { continue };
            notices.extend(successor.map(|successor| format!("{variable} is deprecated: use {successor}")));
            let is_preferred = |other: &Synonym| other.key == key && read(other.variable).is_some();
            if read(&setting.variable()).is_some() || synonyms[..index].iter().any(is_preferred) {
                continue;
            }
            let refusal = |accepted: &dyn std::fmt::Display| {
                Error::explained(
                    ErrorKind::InvalidSetting,
                    format!("{variable} is {text:?}, but must be {accepted}"),
                )
            };
            let translated = translate(&text).map_err(|accepted| refusal(&accepted))?;
            self.store(key as usize, &translated).map_err(|_| refusal(&setting.accepts))?;
        }
        Ok(notices)
    }
}
