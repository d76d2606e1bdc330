//! The standard's variables and Open MPI's, as synonyms of our settings.

use doorbell::Settings;
use doorbell::settings::{Key, Synonym, TABLE};

use crate::call::Level;
use crate::constants::{MAJOR_VERSION, MINOR_VERSION, VENDOR_STRING};

type Translation = Result<String, &'static str>;

const fn synonym(variable: &'static str, key: Key, translate: fn(&str) -> Translation) -> Synonym {
    Synonym { variable, key, successor: None, translate }
}

const fn deprecated(variable: &'static str, successor: Synonym) -> Synonym {
    Synonym { variable, successor: Some(successor.variable), ..successor }
}

const SIZE: Synonym = synonym("SHMEM_SYMMETRIC_SIZE", Key::SymmetricSize, heap_size);
const DELAY: Synonym = synonym("OMPI_MCA_opal_abort_delay", Key::AbortDelay, as_it_is);
const STACK: Synonym = synonym("OMPI_MCA_opal_abort_print_stack", Key::AbortPrintStack, switch);

const SYNONYMS: &[Synonym] = &[
    SIZE,
    deprecated("SMA_SYMMETRIC_SIZE", SIZE),
    synonym("OMPI_MCA_oshmem_lock_recursive", Key::LockRecursive, switch),
    synonym("OMPI_MCA_oshmem_api_verbose", Key::ApiVerbose, as_it_is),
    synonym("OMPI_MCA_oshmem_preconnect_all", Key::PreconnectAll, switch),
    DELAY,
    deprecated("OMPI_MCA_oshmem_abort_delay", DELAY),
    STACK,
    deprecated("OMPI_MCA_oshmem_abort_print_stack", STACK),
];

/// The standard's variables that any value turns on, each as `SHMEM_…` or the deprecated `SMA_…`.
const FLAGS: [(&str, &str); 3] = [
    ("VERSION", "Prints the library's version at the start."),
    ("INFO", "Prints this text at the start."),
    ("DEBUG", "Logs at least what DOORBELL_API_VERBOSE=1 does."),
];

fn as_it_is(text: &str) -> Translation {
    Ok(text.into())
}

/// Open MPI also takes any integer, and a few more words.
fn switch(text: &str) -> Translation {
    Ok(match (text.parse::<i64>(), &*text.to_lowercase()) {
        (Ok(0), _) | (_, "f" | "disabled") => "off",
        (Ok(_), _) | (_, "t" | "enabled") => "on",
        _ => text,
    }
    .into())
}

/// The standard rounds up, and ignores whatever follows a unit.
fn heap_size(text: &str) -> Translation {
    const ACCEPTED: &str = "a number of bytes, which k, m, g or t may follow";
    let is_exponent = |at: usize| {
        text[at..].starts_with(['e', 'E']) && text[at + 1..].starts_with(|next: char| next.is_ascii_digit())
    };
    let end = text
        .char_indices()
        .find(|&(at, letter)| !(letter.is_ascii_digit() || letter == '.' || is_exponent(at)));
    let (number, rest) = text.split_at(end.map_or(text.len(), |(at, _)| at));
    let unit =
        rest.trim_start().chars().next().map_or(Some(0), |unit| "bkmgt".find(unit.to_ascii_lowercase()));
    let bytes =
        number.parse::<f64>().ok().zip(unit).map(|(number, power)| number * 1024f64.powi(power as i32));
    bytes.map(|bytes| (bytes.ceil() as u64).to_string()).ok_or(ACCEPTED)
}

/// What this face does by the settings.
pub(crate) struct Controls {
    pub(crate) settings: Settings,
    verbosity: u64,
    /// What one PE should print at the start.
    pub(crate) notices: Vec<String>,
}

impl Controls {
    pub(crate) fn from_env() -> Result<Self, doorbell::Error> {
        let (settings, mut notices) = Settings::from_env_with(SYNONYMS)?;
        let [version, info, debug] = FLAGS.map(|(name, _)| {
            let is_set = |prefix| std::env::var_os(format!("{prefix}_{name}")).is_some();
            notices.extend(is_set("SMA").then(|| format!("SMA_{name} is deprecated: use SHMEM_{name}")));
            is_set("SHMEM") || is_set("SMA")
        });
        let vendor = VENDOR_STRING.to_string_lossy();
        notices.extend(
            (version || info).then(|| format!("{vendor}, OpenSHMEM {MAJOR_VERSION}.{MINOR_VERSION}")),
        );
        notices.extend(info.then(|| help(&settings)));
        Ok(Self { verbosity: settings.get(Key::ApiVerbose).max(debug.into()), settings, notices })
    }

    #[inline]
    pub(crate) fn logs(&self, level: Level) -> bool {
        self.verbosity >= level as u64
    }

    pub(crate) fn is_on(&self, key: Key) -> bool {
        self.settings.get(key) != 0
    }
}

fn help(settings: &Settings) -> String {
    let flags = FLAGS.map(|(name, help)| format!("\n  SHMEM_{name}\n      {help}"));
    let others = SYNONYMS.iter().filter(|synonym| synonym.successor.is_none()).map(
        |&Synonym { variable, key, .. }| {
            let help = TABLE[key as usize].help.trim_start_matches("OpenSHMEM: ");
            format!("\n  {variable}, or {}\n      Sets {help}", settings.quote(key))
        },
    );
    format!(
        "OpenSHMEM's variables (`doorbell info` has the others):{}",
        flags.into_iter().chain(others).collect::<String>()
    )
}
